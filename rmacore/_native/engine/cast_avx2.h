/* The casts of model weights, from singles, written out for x86-64 with AVX2, which always
 * comes with F16C. They leave NaNs to the general loops. */
#pragma once

#include "kernels.h"

/* These cast whole vectors up to the first that has a NaN, and return how many elements that was. */
int64_t halves_by_avx2(char *target, const char *source, int64_t count);
int64_t bfloats_by_avx2(char *target, const char *source, int64_t count);

/* A plane as for transpose_plane, of at least this many elements each way. */
#define LEAST_TRANSPOSED 16
/* False if there was a NaN, which is then wrong in the target. */
bool transposed_bfloats_by_avx2(char *target, const char *source, Loop outer, Loop inner);
