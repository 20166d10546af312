/* A plane whose target is dense along `inner` and whose source is dense along `outer`. */
#pragma once

#include "kernels.h"

#define TRANSPOSE_MAX_LENGTH 32

void transpose_plane(char *target, const char *source, Loop outer, Loop inner, int64_t length,
                     bool streaming);
