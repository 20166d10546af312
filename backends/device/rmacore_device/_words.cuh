// One-thread kernels that signal, wait and update a word. _cuda_stream.py fills in the structures.

const int MOST_SIGNALS = 16;
const int MOST_CONDITIONS = 8;

// In pinned memory, so that the host can read it, and set it, however the GPU is blocked.
struct Status {
    u64 failure;  // 0, ABORTED or the ticket of the wait that expired.
    u64 seen;     // What that wait last saw.
};
const u64 ABORTED = 1;

__device__ __forceinline__ bool failed(u64 status) {
    return status && load_relaxed(&at<Status>(status)->failure);
}

struct Signals {
    u64 status;
    u64 upstream;  // Another status. If that one has failed, this one does too.
    u64 amount;
    i64 count;
    u64 addresses[MOST_SIGNALS];
};

extern "C" __global__ void rmacore_signal(const __grid_constant__ Signals signals) {
    if (failed(signals.status)) return;
    if (failed(signals.upstream)) {
        store_release(&at<Status>(signals.status)->failure, ABORTED);
        return;
    }
    __threadfence_system();
    // The CPU and other GPUs read these words, so the scope is the system. None of them adds to
    // one, so the bus need not have atomics.
    for (i64 index = 0; index < signals.count; index++)
        atomicAdd_system(at<u64>(signals.addresses[index]), signals.amount);
}

enum Comparison { GEQ, EQ, AND, NOR };

// Compares `value` with the sum of `terms` words, `step` bytes apart.
struct Condition {
    u64 address;
    i64 terms, step;
    i64 comparison;
    u64 value;
};

struct Wait {
    u64 status;
    u64 ticket;
    u64 nanoseconds;
    i64 count;
    Condition conditions[MOST_CONDITIONS];
};

__device__ __forceinline__ bool holds(const Condition &condition, u64 &seen) {
    seen = 0;
    for (i64 term = 0; term < condition.terms; term++)
        seen += load_relaxed(at<u64>(condition.address + term * condition.step));
    switch (condition.comparison) {
        case GEQ: return (i64)(seen - condition.value) >= 0;
        case EQ: return seen == condition.value;
        case AND: return (seen & condition.value) != 0;
        default: return ~(seen | condition.value) != 0;
    }
}

// It records an expiry and returns, since a trap would ruin the context.
extern "C" __global__ void rmacore_wait(const __grid_constant__ Wait wait) {
    Status *status = at<Status>(wait.status);
    u64 begun = nanoseconds_now(), seen;
    for (i64 index = 0; index < wait.count; index++) {
        while (!holds(wait.conditions[index], seen)) {
            if (failed(wait.status)) return;
            // Signed, because the timer may be stepped back.
            if ((i64)(nanoseconds_now() - begun) >= (i64)wait.nanoseconds) {
                status->seen = seen;
                store_release(&status->failure, wait.ticket);
                return;
            }
            __nanosleep(200);
        }
    }
    __threadfence_system();
}

enum Change { LOAD, STORE, ADD, SWAP, CAS };

struct Update {
    u64 status;
    u64 address;
    i64 width, change;
    u64 operand, expected;
    u64 result;  // Where the old value goes, unless it is a store.
};

template <typename Word>
__device__ __forceinline__ Word change_word(u64 address, i64 change, Word operand, Word expected) {
    Word *word = at<Word>(address);
    if (change == ADD) return atomicAdd_system(word, operand);
    if (change == SWAP) return atomicExch_system(word, operand);
    return atomicCAS_system(word, expected, operand);
}

extern "C" __global__ void rmacore_update(const __grid_constant__ Update update) {
    if (failed(update.status)) return;
    __threadfence_system();
    if (update.change == STORE) {
        store_release(at<u64>(update.address), update.operand);
        return;
    }
    u64 address = update.address, operand = update.operand, expected = update.expected;
    u64 old = update.change == LOAD ? load_relaxed(at<u64>(address))
              : update.width == 8
                  ? change_word<u64>(address, update.change, operand, expected)
                  : change_word<unsigned>(address, update.change, operand, expected);
    store_release(at<u64>(update.result), old);
}
