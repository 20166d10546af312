#include "serving.h"

#include <pthread.h>

#include "cluster/polling.h"

/* A program of another team rings another doorbell, so it is polled. */
#define POLL_SECONDS 200e-6
/* In place of a yield, where a sleep is wanted while messages are moving. */
#define SHORTEST_SLEEP 10e-6
/* The background thread is a safety net: it must not compete with a rank that computes. */
#define SWEEP_SECONDS 20e-3
/* Once it has found work, it goes on looking for this long. */
#define BURST_SECONDS 1e-3

static struct {
    pthread_mutex_t lock;
    Program *first;
    _Atomic int count;
    _Atomic uint32_t listings; /* the background thread parks on it */
    atomic_bool parked;
    bool has_thread, has_fork_handler;
} listed = {.lock = PTHREAD_MUTEX_INITIALIZER};

static bool advance_listed(bool steal, bool in_background)
{
    if (!atomic_load(&listed.count) || pthread_mutex_trylock(&listed.lock))
        return false;
    bool advanced = false;
    for (Program *program = listed.first; program; program = program->next_listed) {
        const Messenger *messenger = program->messenger;
        if (!program_done(program) && !(in_background && messenger && !messenger->has_thread))
            advanced |=
                program_advance(program, false) || (steal && program_advance(program, true));
    }
    pthread_mutex_unlock(&listed.lock);
    return advanced;
}

bool serve_programs(bool steal) { return advance_listed(steal, false); }

bool any_listed(void) { return atomic_load(&listed.count) || listed_messengers; }

bool serve_listed(void)
{
    poll_messengers();
    return serve_programs(true);
}

uint64_t count_advances(void)
{
    pthread_mutex_lock(&listed.lock);
    uint64_t count = atomic_load(&program_advances);
    pthread_mutex_unlock(&listed.lock);
    return count;
}

double longest_sleep(double wanted)
{
    /* Also for programs of this team: another thread may hold one just as its doorbell rings. */
    double most = atomic_load(&listed.count) ? POLL_SECONDS : wanted;
    if (listed_messengers) {
        double pause = pause_between_polls() + SHORTEST_SLEEP;
        most = pause < most ? pause : most;
    }
    return wanted < most ? wanted : most;
}

static bool sweep_once(void) { return poll_in_background() | advance_listed(false, true); }

/* Does what peers wait for while the application is busy outside rmacore. */
static void *sweep(void *unused)
{
    (void)unused;
    for (uint32_t seen = 0;;) {
        os_nap(threaded_messengers ? pause_in_background() : SWEEP_SECONDS);
        /* Steps come in bursts, with the peer's answer between them. */
        if (sweep_once()) {
            for (double last = os_now(); os_now() - last < BURST_SECONDS; os_yield()) {
                if (application_has_polled())
                    break;
                if (sweep_once())
                    last = os_now();
            }
        }
        /* It parks only after a quiet spell, so that a busy solver never pays for waking it. */
        atomic_store(&listed.parked, true);
        uint32_t listings = atomic_load(&listed.listings);
        if (listings == seen && !atomic_load(&listed.count) && !threaded_messengers)
            os_sleep_on(&listed.listings, listings, 3600);
        atomic_store(&listed.parked, false);
        seen = listings;
    }
    return NULL;
}

/* A forked child has no threads, and must not take part in its parent's runs. */
static void forget_in_child(void)
{
    pthread_mutex_init(&listed.lock, NULL);
    for (Program *program = listed.first; program; program = program->next_listed)
        program->listed = false;
    listed.first = NULL;
    listed.has_thread = false;
    atomic_store(&listed.count, 0);
}

/* With the lock, which it releases. */
static void wake_thread(void)
{
    if (!listed.has_fork_handler)
        listed.has_fork_handler = !pthread_atfork(NULL, NULL, forget_in_child);
    if (!listed.has_thread)
        listed.has_thread = os_start_thread(sweep);
    pthread_mutex_unlock(&listed.lock);

    atomic_fetch_add(&listed.listings, 1);
    if (atomic_load(&listed.parked))
        os_wake_all(&listed.listings);
}

void serve_in_background(void)
{
    pthread_mutex_lock(&listed.lock);
    wake_thread();
}

void list_program(Program *program)
{
    pthread_mutex_lock(&listed.lock);
    if (!atomic_exchange(&program->listed, true)) {
        program->next_listed = listed.first;
        listed.first = program;
        atomic_fetch_add(&listed.count, 1);
    }
    wake_thread();
}

void unlist_program(Program *program)
{
    if (!program->listed)
        return;
    pthread_mutex_lock(&listed.lock);
    /* Again, since a thread that closes the schedule may race with the one that waits for it. */
    if (atomic_exchange(&program->listed, false)) {
        Program **link = &listed.first;
        while (*link != program)
            link = &(*link)->next_listed;
        *link = program->next_listed;
        atomic_fetch_sub(&listed.count, 1);
    }
    pthread_mutex_unlock(&listed.lock);
}
