/* Casts between floating types, made while copying. */
#pragma once

#include "kernels.h"

/* rmacore/_memory/casts.py has the same orders, and chooses among them. */
enum {
    CAST_LOOKUP, /* in `table`, by the source's top bits; the last says whether any below is set */
    CAST_SINGLE_TO_BFLOAT,
    CAST_SINGLE_TO_HALF,
    CAST_SINGLE_TO_DOUBLE,
    CAST_BFLOAT_TO_SINGLE,
    CAST_DOUBLE_TO_SINGLE,
};
/* A double may become a single first. Rounding that to odd leaves the second rounding exact. */
enum { FIRST_NOTHING, FIRST_TO_NEAREST, FIRST_TO_ODD };

typedef struct {
    int64_t method, first;
    int64_t source_size, target_size;
    const void *table;
} Cast;

/* Lengths and positions in a cast count the bytes of its narrower type. These give each side's. */
static inline int64_t cast_unit(const Cast *cast) { return min64(cast->source_size, cast->target_size); }
static inline int64_t source_scale(const Cast *cast) { return cast->source_size / cast_unit(cast); }
static inline int64_t target_scale(const Cast *cast) { return cast->target_size / cast_unit(cast); }

/* Casts `count` adjacent elements, which need not be aligned. */
void cast_elements(char *target, const char *source, int64_t count, const Cast *cast);

/* As copy_plane, or with `transposed` as transpose_plane. */
void cast_plane(char *target, const char *source, Loop outer, Loop inner, int64_t length,
                bool transposed, const Cast *cast);
