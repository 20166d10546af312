/* Counters, and the doorbell that their owner sleeps on. Both may be shared by processes.
 *
 * Every access is sequentially consistent. That publishes the data written before a signal, on
 * Arm as on x86-64, and makes "add, then look for a sleeper" safe against "arm, then look at the
 * counter": one of the two always sees the other. */
#pragma once

#include "os.h"

typedef _Atomic uint64_t Counter;

typedef struct {
    _Atomic uint32_t rings;
    _Atomic uint32_t armed; /* the marks below */
} Doorbell;

/* A thread sleeps on `rings`; an event loop listens on the socket whose name is in the rest. */
enum { SLEEPER_MARK = 1, LISTENER_MARK = 2, LISTENER_SHIFT = 2 };

/* Makes a system call only if someone may be asleep, and then only once. */
static inline void doorbell_ring(Doorbell *bell)
{
    uint32_t marks = atomic_load(&bell->armed) ? atomic_exchange(&bell->armed, 0) : 0;
    if (marks & SLEEPER_MARK) {
        atomic_fetch_add(&bell->rings, 1);
        os_wake_all(&bell->rings);
    }
    if (marks & LISTENER_MARK)
        os_wake_socket(marks >> LISTENER_SHIFT);
}

/* Arm, test what is awaited once more, and only then sleep with the ticket. */
static inline uint32_t doorbell_arm(Doorbell *bell)
{
    uint32_t ticket = atomic_load(&bell->rings);
    atomic_fetch_or(&bell->armed, SLEEPER_MARK);
    return ticket;
}

/* The same for an event loop. It takes the place of any other, which must then rely on a timer. */
static inline void doorbell_arm_socket(Doorbell *bell, uint32_t name)
{
    uint32_t marks = atomic_load(&bell->armed), own = name << LISTENER_SHIFT | LISTENER_MARK;
    while (!atomic_compare_exchange_weak(&bell->armed, &marks, own | (marks & SLEEPER_MARK))) {
    }
}

static inline void doorbell_sleep(Doorbell *bell, uint32_t ticket, double seconds)
{
    os_sleep_on(&bell->rings, ticket, seconds);
}

static inline void counter_add(Counter *counter, uint64_t amount, Doorbell *bell)
{
    atomic_fetch_add(counter, amount);
    doorbell_ring(bell);
}

/* Before the data that an addition will announce. The addition waits for the data's cache lines,
 * and would only then ask for its own. */
static inline void counter_prefetch(Counter *counter)
{
#if defined(__x86_64__)
    __asm__ volatile("prefetchw %0" : : "m"(*(const char *)counter));
#else
    __builtin_prefetch(counter, 1);
#endif
}

static inline bool counter_reached(Counter *counter, uint64_t value)
{
    return (int64_t)(atomic_load(counter) - value) >= 0;
}

static inline void cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}
