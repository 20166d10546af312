#define _POSIX_C_SOURCE 200809L
#include "polling.h"

#include <pthread.h>

#define CALLS_PER_POLL 32
#define YIELDS_FOR_LOCK 100
/* A wait does not sleep until nothing has moved for this long. A large message shows no sign of
 * progress, and may advance only while both of its ends poll. */
#define QUIET_SECONDS 2e-3
#define IN_FLIGHT_SECONDS 0.1
/* After that it sleeps for this share of the quiet time, so it is never much later for it. */
#define BACK_OFF 0.125
#define LONGEST_PAUSE 500e-6
#define SHORTEST_NAP 50e-6
/* Short enough that a peer has its answer in 20 ms, and long enough to cost under 1% of a core. */
#define LONGEST_NAP 8e-3
/* A library may look at its network in only one of so many calls. */
#define POLLS_PER_NAP 4

_Atomic int listed_messengers, threaded_messengers;

/* A mutex would cost a tenth of a short message. This is seldom held for long, and never by a
 * thread that has nothing to do, so those that want it can poll. */
static _Atomic pthread_t holder;
static int depth;
static _Atomic int lock_waiters;
static Messenger *first;

static atomic_bool has_moved, is_in_flight, has_polled;
static _Atomic double moved_at;

static bool take_lock(bool gives_way)
{
    pthread_t self = pthread_self(), seen = atomic_load_explicit(&holder, memory_order_relaxed);
    if (seen != self &&
        (seen || (gives_way && atomic_load_explicit(&lock_waiters, memory_order_relaxed)) ||
         !atomic_compare_exchange_strong_explicit(&holder, &seen, self, memory_order_acquire,
                                                  memory_order_relaxed)))
        return false;
    depth++;
    return true;
}

void links_lock(void)
{
    if (take_lock(false))
        return;
    atomic_fetch_add(&lock_waiters, 1);
    for (int64_t tries = 0; !take_lock(false); tries++)
        if (tries < YIELDS_FOR_LOCK)
            os_yield();
        else
            os_nap(SHORTEST_NAP);
    atomic_fetch_sub(&lock_waiters, 1);
}

/* A thread that polls would otherwise have the lock back before a waiter has looked. */
bool links_try_lock(void) { return take_lock(true); }

void links_unlock(void)
{
    if (!--depth)
        atomic_store_explicit(&holder, 0, memory_order_release);
}

/* A forked child has no other threads, and must not touch its parent's network. */
static void forget_in_child(void)
{
    if (holder != pthread_self()) {
        depth = 0;
        holder = 0;
    }
    for (; first; first = first->next_listed)
        messenger_fail(first, "the team was inherited through fork");
    listed_messengers = threaded_messengers = lock_waiters = 0;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_in_child);
}

void list_messenger(Messenger *messenger, bool has_thread)
{
    messenger->next_listed = first;
    first = messenger;
    messenger->has_thread = has_thread;
    listed_messengers++;
    threaded_messengers += has_thread;
}

bool unlist_messenger(Messenger *messenger)
{
    for (Messenger **place = &first; *place; place = &(*place)->next_listed)
        if (*place == messenger) {
            *place = messenger->next_listed;
            listed_messengers--;
            threaded_messengers -= messenger->has_thread;
            messenger->has_thread = false;
            return true;
        }
    return false;
}

static void note(atomic_bool *fact, bool value)
{
    atomic_store_explicit(fact, value, memory_order_relaxed);
}

static bool poll_and_note(Messenger *messenger)
{
    bool moved = messenger_poll(messenger);
    if (moved)
        note(&has_moved, true);
    return moved;
}

bool poll_messenger(Messenger *messenger)
{
    if (!links_try_lock())
        return false;
    note(&has_polled, true);
    bool moved = poll_and_note(messenger);
    links_unlock();
    return moved;
}

static bool poll_listed(bool in_background)
{
    if (!atomic_load_explicit(&listed_messengers, memory_order_relaxed) || !links_try_lock())
        return false;
    bool moved = false, is_busy = false;
    for (Messenger *messenger = first; messenger; messenger = messenger->next_listed) {
        if (messenger->has_thread || !in_background)
            moved |= poll_and_note(messenger);
        is_busy |= messenger->busy && !messenger->failure;
    }
    if (is_busy && !atomic_load_explicit(&is_in_flight, memory_order_relaxed))
        note(&has_moved, true);
    note(&is_in_flight, is_busy);
    if (!in_background)
        note(&has_polled, true);
    links_unlock();
    return moved;
}

bool poll_messengers(void) { return poll_listed(false); }

bool poll_in_background(void)
{
    for (int polls = 0; threaded_messengers && polls < POLLS_PER_NAP; polls++)
        if (poll_listed(true))
            return true;
    return false;
}

void poll_now_and_then(void)
{
    static _Thread_local unsigned calls;
    if (atomic_load_explicit(&listed_messengers, memory_order_relaxed) >
            atomic_load_explicit(&threaded_messengers, memory_order_relaxed) &&
        ++calls % CALLS_PER_POLL == 0)
        poll_messengers();
}

bool application_has_polled(void)
{
    return atomic_load_explicit(&has_polled, memory_order_relaxed) &&
           atomic_exchange(&has_polled, false);
}

static double quiet_seconds(void)
{
    double now = os_now();
    if (atomic_load_explicit(&has_moved, memory_order_relaxed)) {
        note(&has_moved, false);
        moved_at = now;
    }
    return now - moved_at;
}

static double at_most(double seconds, double most) { return seconds < most ? seconds : most; }

double pause_between_polls(void)
{
    double quiet = quiet_seconds();
    if (quiet < (is_in_flight ? IN_FLIGHT_SECONDS : QUIET_SECONDS))
        return 0;
    return at_most(quiet * BACK_OFF, LONGEST_PAUSE);
}

double pause_in_background(void)
{
    if (application_has_polled())
        return LONGEST_NAP;
    double quiet = quiet_seconds();
    if (is_in_flight && quiet < IN_FLIGHT_SECONDS)
        return SHORTEST_NAP;
    return at_most(SHORTEST_NAP + quiet / 2, LONGEST_NAP);
}
