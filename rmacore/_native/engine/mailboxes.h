/* The meetings of mapped ranks: each fills a box of its own, and then reads everyone's. */
#pragma once

#include "counter.h"

/* Short data shares a cache line with the count that announces it. */
typedef struct {
    Counter meeting;
    int64_t length; /* may exceed the room: the rest then follows in later meetings */
    char data[];
} Mailbox;

/* One rank's view. Two sets of boxes serve in turn, as a reader is at most one meeting behind. */
typedef struct {
    int64_t rank, size;
    char *boxes, *bells;
    int64_t box_step, bell_step;
    uint64_t meetings; /* that this rank has posted for */
} Mailboxes;

static inline int64_t mailbox_room(const Mailboxes *all)
{
    return all->box_step - (int64_t)sizeof(Mailbox);
}

/* A rank's box in the latest meeting. */
static inline Mailbox *mailbox_of(const Mailboxes *all, int64_t rank)
{
    int64_t set = (int64_t)(all->meetings % 2);
    return (Mailbox *)(all->boxes + (set * all->size + rank) * all->box_step);
}

/* Where this rank's next post goes. Once all have come to the latest meeting, nobody reads it. */
static inline char *next_post(const Mailboxes *all)
{
    int64_t set = (int64_t)((all->meetings + 1) % 2);
    return ((Mailbox *)(all->boxes + (set * all->size + all->rank) * all->box_step))->data;
}

/* Begins the next meeting, with what has been written there. */
void mailboxes_announce(Mailboxes *all, int64_t length);
/* Begins the next meeting, with as much of the data as there is room for. */
void mailboxes_post(Mailboxes *all, const char *data, int64_t length);
/* Whether every rank has posted, after a spin too short to release the GIL for. */
bool mailboxes_wait_briefly(const Mailboxes *all);
bool mailboxes_wait(const Mailboxes *all, double seconds);
