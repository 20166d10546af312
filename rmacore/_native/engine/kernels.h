/* The innermost copy loops, specialised by the length of a run. Sources never overlap targets. */
#pragma once

#include "form.h"

#define INLINE static inline __attribute__((always_inline))
#define LINE 64

/* One loop over both sides of a copy. */
typedef struct {
    int64_t count, target_step, source_step;
} Loop;

/* With `streaming`, long runs bypass the cache; call finish_streaming() before telling anyone. */
void copy_run(char *target, const char *source, int64_t length, bool streaming);
void copy_rows(Row target, Row source, int64_t count, int64_t length, bool streaming);
void copy_plane(char *target, const char *source, Loop outer, Loop inner, int64_t length,
                bool streaming);
void finish_streaming(void);
