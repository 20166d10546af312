/* The limit of a put and a flag: two processes that do nothing but store and spin. */
#include <stdatomic.h>
#include <stdint.h>

typedef struct {
    _Alignas(128) uint64_t data;
    _Alignas(128) _Atomic uint64_t flag;
} Mailbox;

/* Makes round trips `first` to `last`, and returns the data that came last. */
uint64_t ping_pong(Mailbox *boxes, int rank, uint64_t first, uint64_t last)
{
    Mailbox *mine = &boxes[rank], *theirs = &boxes[1 - rank];
    for (uint64_t trip = first; trip <= last; trip++) {
        if (rank == 1)
            while (atomic_load_explicit(&mine->flag, memory_order_acquire) < trip) {}
        theirs->data = mine->data + 1;
        atomic_store_explicit(&theirs->flag, trip, memory_order_release);
        if (rank == 0)
            while (atomic_load_explicit(&mine->flag, memory_order_acquire) < trip) {}
    }
    return mine->data;
}
