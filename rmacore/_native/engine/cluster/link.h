/* What a network backend supplies in C. rmacore/toolkit/_cluster/link.py is the same in Python.
 *
 * No function may wait for a peer. They are called by one thread at a time, without the GIL, and
 * never name this rank. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* A send or a receive that is under way. 0 is one that has ended. */
typedef uint64_t LinkRequest;

/* What one rank sends another on a channel arrives once, whole and in order. */
typedef enum {
    CHANNEL_MESSAGES, /* these come from `receive` */
    CHANNEL_PAYLOADS, /* each send on these two fills one `receive_into` of the same length */
    CHANNEL_REPLIES,
} LinkChannel;

typedef struct Link Link;
struct Link {
    int64_t max_message_bytes;
    /* Set by the link, for good, when it fails. `lost` is the rank that it cannot reach, or -1. */
    const char *failure;
    int64_t lost;

    /* The data stays in place until the request has ended. */
    LinkRequest (*send)(Link *link, int64_t rank, LinkChannel channel, const char *data,
                        int64_t nbytes);
    /* Makes progress, and gives the next message or NULL. It starts on a multiple of 16 bytes, and
     * lasts until the next call of this. */
    const char *(*receive)(Link *link);
    /* NULL if the link has messages alone. */
    LinkRequest (*receive_into)(Link *link, int64_t rank, LinkChannel channel, char *data,
                                int64_t nbytes);
    /* Once this is true, the request is not used again. */
    bool (*has_ended)(Link *link, LinkRequest request);
    /* Gives a request up. Its data stays in place for ever. */
    void (*give_up)(Link *link, LinkRequest request, bool is_receive);
};
