/* Waiting: spin, then yield, then sleep, and all the while serve the process's started programs
 * and its messengers. */
#pragma once

#include "serving.h"

/* With more ranks than cores, spinning only delays the rank that is waited for. */
void wait_set_crowded(bool crowded);

/* Spins for about a microsecond, with no system call. */
bool wait_briefly(Counter *counter, uint64_t value);
/* The same for the end of a program, which it serves. If false, `wait_for_program` must follow. */
bool wait_briefly_for_program(Program *program);

/* Whether a wait is over. It may do work of its own. */
typedef bool (*Test)(void *context);
/* Polls a messenger for a few microseconds, with the lock of the links. */
bool poll_briefly(Messenger *messenger, Test is_over, void *context);

/* These return false after `seconds`, which callers keep short so as to notice signals. */
bool wait_for_counter(Counter *counter, uint64_t value, Doorbell *bell, double seconds);
bool wait_until(Test is_over, void *context, Doorbell *bell, double seconds);
bool wait_for_program(Program *program, double seconds);

/* Does what a program can do without waiting, for at most `seconds`. */
void serve_eagerly(Program *program, double seconds);
