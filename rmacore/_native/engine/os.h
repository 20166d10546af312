/* What the engine needs of the operating system. linux.c is the only port. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* Seconds on a clock that never steps. */
double os_now(void);
void os_yield(void);
void os_nap(double seconds);

/* Sleeps while *word is `expected`, for at most `seconds`. The word may be shared by processes. */
void os_sleep_on(_Atomic uint32_t *word, uint32_t expected, double seconds);
void os_wake_all(_Atomic uint32_t *word);
/* Sends an empty datagram to the local socket that the system has given that name, if it can. */
void os_wake_socket(uint32_t name);

#define OS_HUGE_PAGE (2 << 20)

/* A file in memory that has no name, so that nothing outlives its users. -1 and errno on failure. */
int os_create_memory(int64_t nbytes);
/* NULL and errno on failure. The descriptor may be closed afterwards. */
char *os_map(int descriptor, int64_t nbytes);
void os_unmap(char *address, int64_t nbytes);
/* Backs unused pages with memory now, instead of at first touch. False if there is not enough. */
bool os_populate(char *address, int64_t nbytes);

#define OS_MOST_RUNS 256

/* Runs of bytes, at addresses that may be another process's. */
typedef struct {
    int64_t count, addresses[OS_MOST_RUNS], lengths[OS_MOST_RUNS];
} OsRuns;

/* Copies from a process until either list ends. The bytes copied, or -1 if it is not allowed. */
int64_t os_read_process(int64_t process, const OsRuns *target, const OsRuns *source);
/* The same the other way, for one run. */
int64_t os_write_process(int64_t process, char *target, const char *source, int64_t nbytes);

/* Starts a detached thread that takes no signals. */
bool os_start_thread(void *(*body)(void *));
