/* A link as a table of C functions, for backends. `rmacore.toolkit.Link.table` holds its address.
 *
 * Compile with -I and the directory that rmacore.get_include() returns. There is nothing to link.
 *
 * No function may wait for a peer. Those of all of a process's links are called by one thread at a
 * time, though not always the same one. That may or may not hold the GIL, so they must never take
 * it or call Python. They never name this rank, and `nbytes` is never 0. Any time may pass between
 * calls, so heartbeats need a thread of the link's own.
 */
#ifndef RMACORE_LINK_H
#define RMACORE_LINK_H

#include <stdbool.h>
#include <stdint.h>

/* Later versions only add fields at the end of the table. */
#define RMACORE_LINK_VERSION 1

/* A send or a receive that is under way. 0 is one that has ended. */
typedef uint64_t rmacore_link_request;

/* What one rank sends another on a channel arrives once, whole and in order. Nothing is promised
 * between channels. */
typedef enum {
    /* These come from `receive`. */
    RMACORE_LINK_MESSAGES,
    /* Each send on these two fills one `receive_into` of the same length, which may be called
     * before or after the data arrives. Until then the link holds the data, or the send. */
    RMACORE_LINK_PAYLOADS,
    RMACORE_LINK_REPLIES,
} rmacore_link_channel;

typedef struct rmacore_link rmacore_link;
struct rmacore_link {
    int64_t version; /* RMACORE_LINK_VERSION */
    /* No message is longer. It is the same on every rank, and 4 KiB and 64 bytes at least. */
    int64_t max_message_bytes;
    /* NULL and -1, until the link fails for good. If it has lost a rank, the error reads
     * "rank <lost> <failure>". Deliver what has arrived first. A rank that has closed its end of
     * the link is not lost, and one that has died must be reported on every other rank. */
    const char *failure;
    int64_t lost;

    /* The data stays in place until the request has ended. */
    rmacore_link_request (*send)(rmacore_link *link, int64_t rank, rmacore_link_channel channel,
                                 const char *data, int64_t nbytes);
    /* Advances every request, and gives the next message or NULL. It starts on a multiple of 16
     * bytes, and lasts until the next call of this. */
    const char *(*receive)(rmacore_link *link);
    /* NULL if the link has messages alone. Long data is then cut up, and copied at both ends. */
    rmacore_link_request (*receive_into)(rmacore_link *link, int64_t rank,
                                         rmacore_link_channel channel, char *data, int64_t nbytes);
    /* Once this is true, the request is not used again. */
    bool (*has_ended)(rmacore_link *link, rmacore_link_request request);
    /* Gives a request up, just before the link is closed. Its data stays in place for ever. */
    void (*give_up)(rmacore_link *link, rmacore_link_request request, bool is_receive);
};

#endif
