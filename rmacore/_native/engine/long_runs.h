/* Copying one long run, in the way that suits this processor. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* The run is at least this long, and its source does not overlap its target. */
#define LONG_RUN_LEAST 256
void copy_long_run(char *target, const char *source, int64_t length);

/* Whether memcpy, and the kernel's own copy, would crawl between these two addresses. */
bool string_move_crawls(uintptr_t target, uintptr_t source);
