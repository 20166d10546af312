#define _GNU_SOURCE
#include "os.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <linux/memfd.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

/* Newer than some C libraries' headers. A kernel that lacks them answers EINVAL. */
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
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

void os_wake_socket(uint32_t name)
{
    static _Atomic int sender = -1;
    if (sender < 0) {
        int none = -1, made = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
        if (made >= 0 && !atomic_compare_exchange_strong(&sender, &none, made))
            close(made);
    }
    /* A socket that is bound to no name gets an abstract one: a zero byte, and five digits. */
    enum { DIGITS = 5 };
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    for (int i = DIGITS; i; i--, name >>= 4)
        address.sun_path[i] = "0123456789abcdef"[name & 15];
    sendto(sender, "", 0, MSG_DONTWAIT | MSG_NOSIGNAL, (struct sockaddr *)&address,
           offsetof(struct sockaddr_un, sun_path) + 1 + DIGITS);
}

int os_create_memory(int64_t nbytes)
{
    int descriptor = (int)syscall(SYS_memfd_create, "rmacore", MFD_CLOEXEC);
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
    /* Huge pages need an aligned address, which is found inside a larger reservation. */
    size_t size = (size_t)nbytes, room = size + OS_HUGE_PAGE;
    char *reserved = mmap(NULL, room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (reserved == MAP_FAILED)
        return NULL;
    size_t before = -(uintptr_t)reserved % OS_HUGE_PAGE, page = (size_t)sysconf(_SC_PAGESIZE);
    char *address = reserved + before;
    if (mmap(address, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, descriptor, 0) ==
        MAP_FAILED) {
        int cause = errno;
        munmap(reserved, room);
        errno = cause;
        return NULL;
    }
    if (before)
        munmap(reserved, before);
    munmap(address + (size + page - 1) / page * page, OS_HUGE_PAGE - before);
    return address;
}

void os_unmap(char *address, int64_t nbytes) { munmap(address, (size_t)nbytes); }

/* Most systems give shared memory huge pages only on this request, which needs a page to grow
 * from. Where it is refused, small pages serve. */
static void ask_for_huge_pages(char *address, int64_t nbytes)
{
    char *end = address + nbytes;
    address += -(uintptr_t)address % OS_HUGE_PAGE;
    for (; end - address >= OS_HUGE_PAGE; address += OS_HUGE_PAGE)
        if (madvise(address, 1, MADV_POPULATE_WRITE) || madvise(address, OS_HUGE_PAGE, MADV_COLLAPSE))
            return;
}

/* What Linux before 5.14 needs instead of MADV_POPULATE_WRITE. */
static void touch_pages(char *address, int64_t nbytes)
{
    int64_t page = sysconf(_SC_PAGESIZE);
    for (int64_t offset = 0; offset < nbytes; offset += page)
        ((volatile char *)address)[offset] = 0;
}

bool os_populate(char *address, int64_t nbytes)
{
    ask_for_huge_pages(address, nbytes);
    if (madvise(address, (size_t)nbytes, MADV_POPULATE_WRITE) == 0)
        return true;
    if (errno != EINVAL)
        return false;
    touch_pages(address, nbytes);
    return true;
}

static unsigned long to_vectors(struct iovec *vectors, const OsRuns *runs)
{
    for (int64_t i = 0; i < runs->count; i++)
        vectors[i] = (struct iovec){(void *)(uintptr_t)runs->addresses[i], (size_t)runs->lengths[i]};
    return (unsigned long)runs->count;
}

int64_t os_read_process(int64_t process, const OsRuns *target, const OsRuns *source)
{
    struct iovec here[OS_MOST_RUNS], there[OS_MOST_RUNS];
    return process_vm_readv((pid_t)process, here, to_vectors(here, target), there,
                            to_vectors(there, source), 0);
}

int64_t os_write_process(int64_t process, char *target, const char *source, int64_t nbytes)
{
    struct iovec here = {(void *)source, (size_t)nbytes}, there = {target, (size_t)nbytes};
    return process_vm_writev((pid_t)process, &here, 1, &there, 1, 0);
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
