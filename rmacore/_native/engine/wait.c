#include "wait.h"

#include "cluster/polling.h"

/* Yielding adds little to spinning, and lets the peer run if the two have landed on one core. */
#define SPIN_SECONDS 2e-6
/* Waking from a sleep takes tens of microseconds, so sleep only once that no longer counts. */
#define YIELD_SECONDS 1e-3
/* A yield that takes this long gave the core to something that computes. A sleeper is woken ahead
 * of such a process, and a yielder is not, so waits then sleep at once for a while. */
#define SLOW_YIELD_SECONDS 500e-6
#define NO_YIELD_SECONDS 50e-3
/* A stolen piece drags its lines to this core and back, which makes its owner late again. So a
 * rank steals only after idling this long, plus this share of the time that it has worked. */
#define STEAL_SECONDS 10e-6
#define STEAL_SHARE 0.5
#define SPINS_PER_CLOCK_READ 32
#define BRIEF_SPINS 48
#define BRIEF_POLL_SECONDS 5e-6
#define POLLS_PER_CLOCK_READ 16

static atomic_bool crowded;
static _Atomic double no_yield_until;

void wait_set_crowded(bool value) { atomic_store(&crowded, value); }

bool wait_briefly(Counter *counter, uint64_t value)
{
    poll_now_and_then();
    int spins = atomic_load_explicit(&crowded, memory_order_relaxed) ? 0 : BRIEF_SPINS;
    while (!counter_reached(counter, value)) {
        if (!spins--)
            return false;
        cpu_relax();
    }
    return true;
}

bool wait_briefly_for_program(Program *program)
{
    unlist_program(program);
    poll_now_and_then();
    int spins = atomic_load_explicit(&crowded, memory_order_relaxed) ? 0 : BRIEF_SPINS;
    for (;; cpu_relax()) {
        program_advance(program, false);
        if (program_done(program))
            return true;
        if (!spins--)
            return false;
    }
}

bool poll_briefly(Messenger *messenger, Test is_over, void *context)
{
    poll_now_and_then();
    if (!links_try_lock())
        return false;
    bool over, may_spin = !atomic_load_explicit(&crowded, memory_order_relaxed);
    double deadline = 0;
    for (int polls = 1; !(over = is_over(context)) && (may_spin || polls == 1); polls++) {
        poll_messenger(messenger);
        if (polls % POLLS_PER_CLOCK_READ == 0) {
            double now = os_now();
            deadline = deadline ? deadline : now + BRIEF_POLL_SECONDS;
            may_spin = now < deadline;
        }
    }
    links_unlock();
    return over;
}

/* The end of a program, or a test, or else a counter's value. */
typedef struct {
    Program *program;
    Test is_over;
    void *context;
    Counter *counter;
    uint64_t value;
} Goal;

static bool reached(Goal goal)
{
    return goal.program   ? program_done(goal.program)
           : goal.is_over ? goal.is_over(goal.context)
                          : counter_reached(goal.counter, goal.value);
}

static bool work_towards(Goal goal, bool steal)
{
    Program *own = goal.program;
    if (own && (program_advance(own, false) || (steal && program_advance(own, true))))
        return true;
    return poll_messengers() | serve_programs(steal);
}

static bool should_yield(double idle, double now)
{
    /* No message wakes a sleeper, so it would lose more than a slow yield does. */
    if (listed_messengers)
        return idle < YIELD_SECONDS || !pause_between_polls();
    return idle < YIELD_SECONDS && now >= atomic_load(&no_yield_until);
}

static void yield_and_learn(double now)
{
    os_yield();
    if (os_now() - now > SLOW_YIELD_SECONDS)
        atomic_store(&no_yield_until, os_now() + NO_YIELD_SECONDS);
}

static bool wait_for(Goal goal, Doorbell *bell, double seconds)
{
    bool may_spin = !atomic_load_explicit(&crowded, memory_order_relaxed);
    /* A rank that shares its core gains nothing by leaving work to the other, nor does a poll. */
    bool steal = !may_spin || seconds <= 0;
    double began = os_now(), now = began, idle_since = began;
    for (unsigned spins = 1;; spins++) {
        bool worked = work_towards(goal, steal);
        if (reached(goal))
            return true;
        bool spinning = may_spin && now - idle_since < SPIN_SECONDS;
        if (!worked && spinning && seconds > 0 && spins % SPINS_PER_CLOCK_READ) {
            cpu_relax();
            continue;
        }
        now = os_now();
        if (now - began >= seconds)
            return false;
        if (worked) {
            idle_since = now;
        } else if (spinning) {
            continue;
        } else if (should_yield(now - idle_since, now)) {
            steal |= now - idle_since > STEAL_SECONDS + STEAL_SHARE * (idle_since - began);
            yield_and_learn(now);
        } else {
            uint32_t ticket = doorbell_arm(bell);
            if (work_towards(goal, steal = true))
                idle_since = now;
            else if (!reached(goal))
                doorbell_sleep(bell, ticket, longest_sleep(began + seconds - now));
        }
    }
}

bool wait_for_counter(Counter *counter, uint64_t value, Doorbell *bell, double seconds)
{
    return wait_for((Goal){.counter = counter, .value = value}, bell, seconds);
}

bool wait_until(Test is_over, void *context, Doorbell *bell, double seconds)
{
    return wait_for((Goal){.is_over = is_over, .context = context}, bell, seconds);
}

bool wait_for_program(Program *program, double seconds)
{
    /* The caller serves it now, so that the doorbell alone can wake it. */
    unlist_program(program);
    poll_now_and_then();
    bool done = wait_for((Goal){.program = program}, program->bell, seconds);
    if (!done)
        list_program(program);
    return done;
}

void serve_eagerly(Program *program, double seconds)
{
    if (program_advance(program, false) && !program_done(program)) {
        double deadline = os_now() + seconds;
        while ((program_advance(program, false) ||
                (program->sends_on_request && poll_messenger(program->messenger))) &&
               os_now() < deadline) {
        }
    }
    if (!program_done(program))
        list_program(program);
}
