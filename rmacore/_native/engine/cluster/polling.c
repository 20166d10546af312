#define _POSIX_C_SOURCE 200809L
#include "polling.h"

#include <pthread.h>

#define CALLS_PER_POLL 32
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

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local int depth;
static _Atomic int lock_waiters;
static Messenger *first;

static atomic_bool has_moved, is_in_flight, has_polled;
static _Atomic double moved_at;

void links_lock(void)
{
    if (depth++)
        return;
    atomic_fetch_add(&lock_waiters, 1);
    pthread_mutex_lock(&lock);
    atomic_fetch_sub(&lock_waiters, 1);
}

bool links_try_lock(void)
{
    /* A thread that polls would otherwise have the lock back before a sleeper has woken. */
    if (!depth && (atomic_load_explicit(&lock_waiters, memory_order_relaxed) ||
                   pthread_mutex_trylock(&lock)))
        return false;
    depth++;
    return true;
}

void links_unlock(void)
{
    if (!--depth)
        pthread_mutex_unlock(&lock);
}

/* A forked child has no other threads, and must not touch its parent's network. */
static void forget_in_child(void)
{
    pthread_mutex_init(&lock, NULL);
    if (depth)
        pthread_mutex_lock(&lock);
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
    messenger->next_listed = first, first = messenger;
    messenger->has_thread = has_thread;
    listed_messengers++;
    threaded_messengers += has_thread;
}

void unlist_messenger(Messenger *messenger)
{
    for (Messenger **place = &first; *place; place = &(*place)->next_listed)
        if (*place == messenger) {
            *place = messenger->next_listed;
            listed_messengers--;
            threaded_messengers -= messenger->has_thread;
            messenger->has_thread = false;
            return;
        }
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
    if (atomic_load_explicit(&has_moved, memory_order_relaxed))
        note(&has_moved, false), moved_at = now;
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
