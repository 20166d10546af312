#include "queue_link.h"

#include <stdlib.h>
#include <string.h>

/* A request holds one more than its rank, above the number of its message. */
static LinkRequest send(Link *link, int64_t rank, LinkChannel channel, const char *data,
                        int64_t nbytes)
{
    (void)channel;
    QueueLink *queue = (QueueLink *)link;
    QueuedMessage *message = malloc(sizeof *message + (size_t)nbytes);
    if (!message) {
        link->failure = "there was no memory for a message";
        return 0;
    }
    *message = (QueuedMessage){NULL, rank, nbytes};
    memcpy(message->data, data, (size_t)nbytes);
    *(queue->first ? &queue->last->next : &queue->first) = message;
    queue->last = message;
    return (LinkRequest)(rank + 1) << 32 | ++queue->queued[rank];
}

static const char *receive(Link *link)
{
    const char *message = ((QueueLink *)link)->arrived;
    ((QueueLink *)link)->arrived = NULL;
    return message;
}

static bool has_ended(Link *link, LinkRequest request)
{
    return (int32_t)(((QueueLink *)link)->left[(request >> 32) - 1] - (uint32_t)request) >= 0;
}

static void give_up(Link *link, LinkRequest request, bool is_receive)
{
    (void)link, (void)request, (void)is_receive;
}

bool queue_link_open(QueueLink *queue, int64_t size, int64_t max_message_bytes)
{
    queue->link = (Link){RMACORE_LINK_VERSION, max_message_bytes, NULL, -1,
                         send, receive, NULL, has_ended, give_up};
    queue->queued = calloc(2 * (size_t)size, sizeof *queue->queued);
    queue->left = queue->queued ? queue->queued + size : NULL;
    return queue->queued;
}

QueuedMessage *queue_link_take(QueueLink *queue)
{
    QueuedMessage *message = queue->first;
    if (message)
        queue->first = message->next;
    return message;
}

void queue_link_free(QueueLink *queue)
{
    for (QueuedMessage *message; (message = queue_link_take(queue));)
        free(message);
    free(queue->queued);
}
