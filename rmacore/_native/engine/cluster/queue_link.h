/* The link behind which one written in Python works: it takes messages out, and hands them in. */
#pragma once

#include "link.h"

typedef struct QueuedMessage {
    struct QueuedMessage *next;
    int64_t rank, nbytes;
    char data[];
} QueuedMessage;

typedef struct {
    Link link;
    QueuedMessage *first, *last;
    uint32_t *queued, *left; /* by rank: the messages so far, and those of them that have left */
    const char *arrived;     /* the next message to receive, if any */
} QueueLink;

/* False if there is no memory. */
bool queue_link_open(QueueLink *queue, int64_t size, int64_t max_message_bytes);
/* The oldest message to send, which the caller frees; or NULL. */
QueuedMessage *queue_link_take(QueueLink *queue);
void queue_link_free(QueueLink *queue);
