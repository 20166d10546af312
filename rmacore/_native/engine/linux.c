#define _GNU_SOURCE
#include "os.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Newer than some C libraries' headers. A kernel that lacks them answers EINVAL. */
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

static struct timespec to_timespec(double seconds)
{
    time_t whole = (time_t)seconds;
    return (struct timespec){whole, (long)((seconds - (double)whole) * 1e9)};
}

double os_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void os_yield(void) { sched_yield(); }

void os_nap(double seconds)
{
    struct timespec length = to_timespec(seconds);
    nanosleep(&length, NULL);
}

void os_sleep_on(_Atomic uint32_t *word, uint32_t expected, double seconds)
{
    struct timespec limit = to_timespec(seconds);
    syscall(SYS_futex, word, FUTEX_WAIT, expected, &limit, NULL, 0);
}

void os_wake_all(_Atomic uint32_t *word)
{
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

int os_create_memory(int64_t nbytes)
{
    int descriptor = memfd_create("rmacore", MFD_CLOEXEC);
    if (descriptor < 0)
        return -1;
    if (fchmod(descriptor, S_IRUSR | S_IWUSR) == 0 && ftruncate(descriptor, nbytes) == 0)
        return descriptor;
    int cause = errno;
    close(descriptor);
    errno = cause;
    return -1;
}

char *os_map(int descriptor, int64_t nbytes)
{
    void *address = mmap(NULL, (size_t)nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    return address == MAP_FAILED ? NULL : address;
}

void os_unmap(char *address, int64_t nbytes) { munmap(address, (size_t)nbytes); }

bool os_populate(char *address, int64_t nbytes)
{
    return madvise(address, (size_t)nbytes, MADV_POPULATE_WRITE) == 0 || errno == EINVAL;
}

bool os_start_thread(void *(*body)(void *))
{
    sigset_t all, previous;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    bool started = pthread_create(&thread, NULL, body, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (started)
        pthread_detach(thread);
    return started;
}
