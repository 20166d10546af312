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
    _Atomic uint32_t armed;
} Doorbell;

/* Makes a system call only if someone may be asleep, and then only once. */
static inline void doorbell_ring(Doorbell *bell)
{
    if (atomic_load(&bell->armed) && atomic_exchange(&bell->armed, 0)) {
        atomic_fetch_add(&bell->rings, 1);
        os_wake_all(&bell->rings);
    }
}

/* Arm, test what is awaited once more, and only then sleep with the ticket. */
static inline uint32_t doorbell_arm(Doorbell *bell)
{
    uint32_t ticket = atomic_load(&bell->rings);
    atomic_store(&bell->armed, 1);
    return ticket;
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
