/* One-sided operations as messages over a link, which their target's CPU applies.
 *
 * A rank applies each peer's operations in the order of their submission. Nothing here waits, and
 * every function needs the lock of polling.h. */
#pragma once

#include "../counter.h"
#include "../fetch.h"
#include "../transfer.h"
#include "link.h"

#define NO_SLOT (-1)
/* Each counter has a cache line. */
#define COUNTER_BYTES 64
#define DIGEST_BYTES 32
#define ANY_RANK (-1)

/* rmacore/toolkit/_cluster/messenger.py has the same kinds and topics. */
typedef enum {
    OPERATION_WRITE,   /* `detail` is a reduction. With no bytes it is a signal */
    OPERATION_READ,    /* with no bytes, its answer shows that all before it has been applied */
    OPERATION_FETCH,   /* `detail` is a FETCH_DETAIL. `here`, one run, gets the old values */
    OPERATION_CONTROL, /* `here`, one run, is copied. `detail` is a topic and `key` a number */
} OperationKind;
enum { TOPIC_ROUND, TOPIC_MAIL, TOPIC_NOTICE };

#define FETCH_DETAIL(op, width) ((op) << 8 | (width))

/* The memory of `here` and `expected`, and each form that is not copied, must stay until the
 * operation has ended. */
typedef struct {
    OperationKind kind;
    int64_t rank, nbytes;
    Place here;
    int64_t here_words; /* the length of its form, to have that copied; or 0 */
    int32_t key;        /* the segment that `there` lies in */
    Place there;        /* `base` is an offset in it. A form that fits a message is copied */
    int64_t there_words;
    const char *digest; /* NULL, or what names a longer form whatever its offset */
    const char *expected;
    int32_t detail;
    int32_t slot; /* the target's counter, which then grows by `amount` */
    uint64_t amount;
    int64_t piece_bytes; /* 0, or a further limit on what is packed at a time */
    Counter *done; /* this rank's, which grows by 1 once the operation has ended; or NULL */
} Operation;

/* Counts the operations submitted for one rank, from 1. */
typedef uint64_t Ticket;

typedef enum {
    STAGE_ISSUED, /* the link has all of it */
    STAGE_FREED,  /* and its source may be reused */
    STAGE_SENT,   /* and it needs nothing more of this rank, unless it is to be answered */
    STAGE_ENDED,  /* and any answer is in place */
} Stage;

typedef struct Control {
    struct Control *next;
    int32_t sender, topic, number;
    int64_t nbytes;
    char data[];
} Control;

typedef struct Peer Peer;
typedef struct LinkBuffer LinkBuffer;

typedef struct {
    int32_t key;
    char *address;
} AttachedSegment;

typedef struct {
    LinkBuffer *first;
    int64_t count;
} SpareBuffers;

typedef struct Messenger {
    Link *link;
    int64_t rank, size;
    int64_t inline_bytes, inline_words; /* the most data, and form, that a message carries */
    int64_t piece_bytes;                /* the most that is packed at a time */
    char *counters;
    Doorbell *bell;

    const char *failure; /* once set, nothing more is sent or applied */
    int64_t lost;        /* the first rank that is known to have gone, or -1 */
    bool is_closing;
    atomic_bool has_thread; /* whether the background thread may call its link */

    Peer **peers; /* by rank; NULL until there is traffic */
    Peer *busy;   /* those that polling has something to do for */
    Peer *dirty;  /* those that a flush may have something to wait for */
    AttachedSegment *segments;
    int64_t segment_count;
    Control *rounds, *controls, **last_control;
    SpareBuffers tiny, large;
    int64_t packed_bytes, unpacking_bytes; /* in the buffers of origins, and of targets */
    double scratch_taken_at;
    struct Messenger *next_listed;
} Messenger;

/* False if there is no memory. */
bool messenger_open(Messenger *messenger, Link *link, int64_t rank, int64_t size,
                    int64_t piece_bytes);
/* Lets peers reach memory. A write to a negative key that has been detached is discarded. */
bool messenger_attach(Messenger *messenger, int32_t key, char *address);
void messenger_detach(Messenger *messenger, int32_t key);

/* Begins an operation. 0 if the messenger has failed. */
Ticket messenger_submit(Messenger *messenger, const Operation *operation);
Ticket messenger_latest(const Messenger *messenger, int64_t rank);
/* Whether the operation, and every earlier one for that rank, has come so far. */
bool messenger_has_reached(const Messenger *messenger, int64_t rank, Ticket ticket, Stage stage);
/* No operation under way will add to this `done` counter. */
void messenger_forget_counter(Messenger *messenger, const Counter *done);

/* Applies at most one new message, and advances what is under way. Whether anything moved. */
bool messenger_poll(Messenger *messenger);

/* Begins to complete all transfers at their targets; for one rank or ANY_RANK. */
void messenger_flush(Messenger *messenger, int64_t rank);
/* A rank that the flush still waits for, or -1. */
int64_t messenger_unflushed(Messenger *messenger, int64_t rank);
/* Whether all that was submitted has been applied, control data too. If not, it soon is. */
bool messenger_settle(Messenger *messenger, int64_t rank);

/* What a rank sent for a round; and the oldest of any other topic. The caller frees them. */
Control *messenger_take_round(Messenger *messenger, int64_t sender, int32_t number);
Control *messenger_take_control(Messenger *messenger);

/* Collective, once all is settled. True when no message is left to send or to receive. */
bool messenger_close(Messenger *messenger);
/* Tells every rank that this one has gone, unless another has. */
void messenger_abandon(Messenger *messenger);
/* Ends its use of the link. Whether the link may still touch memory that it was given. */
bool messenger_stop(Messenger *messenger);
/* The first failure is the one that is kept. */
void messenger_fail(Messenger *messenger, const char *why);
