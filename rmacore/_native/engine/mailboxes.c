#include "mailboxes.h"

#include <string.h>

#include "wait.h"

static Doorbell *bell_of(const Mailboxes *all, int64_t rank)
{
    return (Doorbell *)(all->bells + rank * all->bell_step);
}

void mailboxes_post(Mailboxes *all, const char *data, int64_t length)
{
    memcpy(next_post(all), data, (size_t)min64(length, mailbox_room(all)));
    mailboxes_announce(all, length);
}

void mailboxes_announce(Mailboxes *all, int64_t length)
{
    all->meetings++;
    Mailbox *own = mailbox_of(all, all->rank);
    own->length = length;
    /* The store waits for its line, and meanwhile those of the ranks that came earlier arrive. */
    for (int64_t rank = 0; rank < all->size; rank++)
        if (rank != all->rank)
            __builtin_prefetch(mailbox_of(all, rank));
    atomic_store(&own->meeting, all->meetings);
    /* The last to post finds every box filled, and wakes the sleepers. */
    for (int64_t rank = 0; rank < all->size; rank++)
        if (!counter_reached(&mailbox_of(all, rank)->meeting, all->meetings))
            return;
    for (int64_t rank = 0; rank < all->size; rank++)
        doorbell_ring(bell_of(all, rank));
}

bool mailboxes_wait_briefly(const Mailboxes *all)
{
    for (int64_t rank = 0; rank < all->size; rank++)
        if (!wait_briefly(&mailbox_of(all, rank)->meeting, all->meetings))
            return false;
    return true;
}

bool mailboxes_wait(const Mailboxes *all, double seconds)
{
    double deadline = os_now() + seconds;
    for (int64_t rank = 0; rank < all->size; rank++) {
        Counter *meeting = &mailbox_of(all, rank)->meeting;
        if (!counter_reached(meeting, all->meetings) &&
            !wait_for_counter(meeting, all->meetings, bell_of(all, all->rank), deadline - os_now()))
            return false;
    }
    return true;
}
