/* The list of a process's started programs, and the background thread that serves it. */
#pragma once

#include "program.h"

/* A listed program is served by every wait and, if nobody waits, by a background thread.
 * One must be unlisted before its memory goes. */
void list_program(Program *program);
void unlist_program(Program *program);
/* Has that thread serve the messengers that allow it, too. */
void serve_in_background(void);
/* Whether there is a program or a messenger to serve. */
bool any_listed(void);
/* One turn for each program. Whether one advanced. */
bool serve_programs(bool steal);
/* The same, after a turn for each messenger. */
bool serve_listed(void);
/* program_advances, once no thread is in the middle of a listed program's step. */
uint64_t count_advances(void);
/* How long a sleep may last without neglecting them. */
double longest_sleep(double wanted);
