/* Values and flags for running kernels: C11, C++ and CUDA (sm_70 and later).
 *
 * Compile with -I and the directory that rmacore.get_include() returns. There is nothing to link.
 * A kernel takes `word.address`, which is a word of its own rank, as a pointer to rmacore_word,
 * and `flag.handle(rank)` as a rmacore_word.
 *
 * Whoever sees a written value or a raised flag also sees what that thread stored before it. On a
 * GPU that is one thread: synchronise the block first, and let one of its threads signal.
 */
#ifndef RMACORE_H
#define RMACORE_H

#ifdef __CUDACC_RTC__ /* NVRTC has no system headers. */
typedef unsigned long long rmacore_word;
#define RMACORE_FUNCTION static __device__ inline
#else
#include <sched.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/select.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#ifndef __cplusplus
long syscall(long, ...); /* Strict C11 hides it. */
#endif
typedef uint64_t rmacore_word;
#ifdef __CUDACC__
#define RMACORE_FUNCTION static __host__ __device__ inline
#else
#define RMACORE_FUNCTION static inline
#endif
#endif

/* The numbers are those of CUDA and Ascend. */
typedef enum {
    RMACORE_GEQ = 0, /* word - value, as a signed number, is not negative */
    RMACORE_EQ = 1,  /* word is value */
    RMACORE_AND = 2, /* some bit is set in both */
    RMACORE_NOR = 3  /* some bit is clear in both */
} rmacore_comparison;

/* A timeout that never expires. On a GPU, a kernel that waits for ever can hang the device. */
#define RMACORE_FOREVER 1e300

/* Stores a value, with release ordering for the whole system. */
RMACORE_FUNCTION void rmacore_write_value(rmacore_word *word, rmacore_word value)
{
#ifdef __CUDA_ARCH__
    asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
#else
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
#endif
}

/* Loads a value, with acquire ordering for the whole system. */
RMACORE_FUNCTION rmacore_word rmacore_read_value(const rmacore_word *word)
{
#ifdef __CUDA_ARCH__
    rmacore_word seen;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(seen) : "l"(word) : "memory");
    return seen;
#else
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
#endif
}

/* Names that end in an underscore are not part of the interface. */

RMACORE_FUNCTION int rmacore_holds_(rmacore_word seen, rmacore_word value, rmacore_comparison cmp)
{
    switch (cmp) {
    case RMACORE_GEQ:
        return (seen - value) >> 63 == 0;
    case RMACORE_EQ:
        return seen == value;
    case RMACORE_AND:
        return (seen & value) != 0;
    case RMACORE_NOR:
        return ~(seen | value) != 0;
    }
    return 0;
}

RMACORE_FUNCTION long long rmacore_nanoseconds_(void)
{
#ifdef __CUDA_ARCH__
    long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
#else
    struct timespec now;
#ifdef CLOCK_MONOTONIC
    clock_gettime(CLOCK_MONOTONIC, &now);
#else /* Strict C11 hides every other clock. */
    timespec_get(&now, TIME_UTC);
#endif
    return now.tv_sec * 1000000000LL + now.tv_nsec;
#endif
}

/* The writer may need this processor, so give it up, and for longer once the wait is a long one. */
RMACORE_FUNCTION void rmacore_pause_(double waited)
{
#ifdef __CUDA_ARCH__
    asm volatile("nanosleep.u32 %0;" : : "r"(waited < 1e-3 ? 32u : 1024u));
#else
    struct timeval nap = {0, 50};
    if (waited < 1e-3)
        sched_yield();
    else
        select(0, NULL, NULL, NULL, &nap);
#endif
}

/* Waits for the sum of `terms` words, `step` bytes apart. */
RMACORE_FUNCTION int rmacore_wait_(const rmacore_word *first, long long terms, long long step,
                                   rmacore_word value, rmacore_comparison cmp, double timeout)
{
    const long long began = rmacore_nanoseconds_();
    for (;;) {
        /* The clock is read first, so that a thread that was descheduled still looks once more. */
        const double waited = 1e-9 * (double)(rmacore_nanoseconds_() - began);
        rmacore_word seen = 0;
        for (long long term = 0; term < terms; term++)
            seen += rmacore_read_value(first + term * (step / 8));
        if (rmacore_holds_(seen, value, cmp))
            return 1;
        if (!(waited < timeout))
            return 0;
        rmacore_pause_(waited);
    }
}

/* What a handle points to. Places are in bytes from the handle. */
typedef struct {
    long long added;    /* the word that this rank's kernels add to */
    long long doorbell; /* what the counter's owner sleeps on, or 0 */
    long long first;    /* the count is the sum of `terms` words from here, `step` bytes apart */
    long long terms, step;
} rmacore_flag_;

RMACORE_FUNCTION void *rmacore_place_(rmacore_word handle, long long offset)
{
    return (void *)(handle + (rmacore_word)offset);
}

/* Waits until the word compares with `value`, and returns 1; or returns 0 after `timeout` seconds.
 * A timeout of 0 polls. The word is sampled, so a value that is soon overwritten can be missed.
 */
RMACORE_FUNCTION int rmacore_wait_value(const rmacore_word *word, rmacore_word value,
                                        rmacore_comparison cmp, double timeout)
{
    return rmacore_wait_(word, 1, 0, value, cmp, timeout);
}

/* Adds to the counter that `flag.handle(rank)` names, with release ordering for the whole system. */
RMACORE_FUNCTION void rmacore_flag_add(rmacore_word handle, rmacore_word n)
{
    const rmacore_flag_ *flag = (const rmacore_flag_ *)rmacore_place_(handle, 0);
    rmacore_word *counter = (rmacore_word *)rmacore_place_(handle, flag->added);
#ifdef __CUDA_ARCH__
    asm volatile("red.release.sys.add.u64 [%0], %1;" : : "l"(counter), "l"(n) : "memory");
#else
    /* A doorbell is a count of rings, which is a futex, and a mark that a sleeper sets. */
    uint32_t *rings = (uint32_t *)rmacore_place_(handle, flag->doorbell), *mark = rings + 1;
    const int futex_wake = 1;
    __atomic_fetch_add(counter, n, __ATOMIC_SEQ_CST);
    if (flag->doorbell && __atomic_load_n(mark, __ATOMIC_SEQ_CST) &&
        __atomic_exchange_n(mark, 0, __ATOMIC_SEQ_CST)) {
        __atomic_fetch_add(rings, 1, __ATOMIC_SEQ_CST);
        syscall(SYS_futex, rings, futex_wake, INT32_MAX, NULL, NULL, 0);
    }
#endif
}

/* Waits until this rank's counter is at least `n`, and returns 1; or 0 after `timeout` seconds. */
RMACORE_FUNCTION int rmacore_flag_wait(rmacore_word handle, rmacore_word n, double timeout)
{
    const rmacore_flag_ *flag = (const rmacore_flag_ *)rmacore_place_(handle, 0);
    const rmacore_word *first = (const rmacore_word *)rmacore_place_(handle, flag->first);
    return rmacore_wait_(first, flag->terms, flag->step, n, RMACORE_GEQ, timeout);
}

#undef RMACORE_FUNCTION

#endif
