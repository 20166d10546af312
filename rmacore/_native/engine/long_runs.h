/* Copying one long run, in the way that suits this processor. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define PAGE 4096

/* The source does not overlap the target. */
void copy_long_run(char *target, const char *source, int64_t length);

/* Whether memcpy, and the kernel's own copy, would crawl between these two addresses. */
bool string_move_crawls(uintptr_t target, uintptr_t source);
