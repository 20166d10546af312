/* One rank's side of a router's calls. Nothing here waits.
 *
 * In each call, two neighbours send each other one message, even an empty one. So neither is ever
 * more than a call ahead, and two slots, used in turn, hold a message's head and its first bytes.
 * The rest follows in chunks, through a ring that the receiver lends to one sender at a time. Each
 * chunk takes a credit.
 *
 * Two mapped ranks whose slots are large swap them instead. Each writes its next head or chunk into
 * the slot that it has just read, whose lines are in its own cache, which halves the traffic between
 * the cores. They send each other equally many chunks, empty ones if need be, and no credits.
 *
 * The rows have no place until every head has come. Chunks that come sooner are spooled, so that
 * their sender does not wait for a third rank. */
#pragma once

#include "counter.h"
#include "rows.h"

#define RING_SLOTS 4
#define MOST_RINGS 4
/* Added to a neighbour's count of arrivals by a rank that will send no more. */
#define ROUTER_GONE (UINT64_C(1) << 62)

enum { CALL_SEND, CALL_REPLY, CALL_MIGRATE };

typedef struct {
    uint64_t hash;
    char text[88];
} RowLabel;

typedef struct {
    int64_t call;
    int64_t delivery; /* the one that a reply answers */
    int64_t rows, row_bytes;
    RowLabel label;
} Head;

/* Where one rank of a pair receives. Offsets count from `staging`; unmapped addresses are NULL. */
typedef struct {
    char *staging;
    int64_t heads, head_slot_bytes, ring, chunk_bytes;
    Counter *arrivals, *credits;
    Counter *events; /* counts both kinds for all neighbours, if the rank waits natively */
    Doorbell *bell;
} Inbox;

/* All of it is 64-bit words, which rmacore/_team/routers/inboxes.py fills in. */
typedef struct {
    int64_t sends, receives; /* whether `send` may move rows that way */
    int64_t swaps;
    int64_t ring_number;
    int64_t arrivals_slot, credits_slot; /* of the neighbour's counters */
    Inbox own, theirs;
} Pair;

/* A message under way: its bytes, and its chunks after the head. */
typedef struct {
    int64_t nbytes, bytes_done, chunks, chunks_done;
} Message;

typedef struct {
    Pair pair;
    uint64_t seen_arrivals, seen_credits; /* as the latest turn found them */
    uint64_t taken, spent;                /* the arrivals and credits used, in all calls */
    uint64_t posted;                      /* the slots handed over, if the pair swaps them */
    Message out, in;
    bool has_head;
    Head head;
    int64_t granted;  /* credits given in this call */
    int64_t unpacked; /* bytes of `in` that are in place */
    char *first;      /* where the bytes that came with the head are */
    char *spool;
} Neighbor;

typedef enum { FROM_GPU_TO_GPU, FROM_HOST_TO_GPU, FROM_GPU_TO_HOST } Direction;

/* What needs the transport. Each returns false or NULL if it failed. */
typedef struct {
    void *context;
    /* Sends the start of the outbox to a neighbour that is not mapped, and counts its arrival. */
    bool (*put)(void *context, int64_t bin, int64_t offset, int64_t nbytes);
    bool (*grant)(void *context, int64_t bin, int64_t credits);
    /* Memory of the staging's kind, which lasts until the call ends. */
    char *(*spool)(void *context, int64_t nbytes);
    /* NULL unless the staging and the rows are on a GPU. Rows are then adjacent and sorted. */
    bool (*copy)(void *context, char *target, const char *source, int64_t nbytes, Direction);
} RouterHooks;

typedef enum {
    ROUTER_DONE,
    ROUTER_IDLE,     /* it needs a neighbour */
    ROUTER_WORKING,  /* it has more to do */
    ROUTER_MISMATCH, /* `culprit` made another call */
    ROUTER_LOST,     /* `culprit` has gone */
    ROUTER_FAILED,   /* a hook did */
} RouterStatus;

typedef struct {
    int64_t count, own_bin; /* this rank has a bin too, whose neighbour is unused */
    Neighbor *neighbors;
    char *outbox;
    RouterHooks hooks;
    int64_t calls, culprit;
    int64_t borrowers[MOST_RINGS]; /* the bin that has each ring, or -1 */

    /* The current call */
    Head head;
    Rows source, target, kept;
    const int64_t *sent; /* where each bin's rows start in `source` */
    int64_t *received;   /* and in `target`, once that is placed */
    bool posted, placed;
} Router;

/* Begins a call, which is then done once the rows can be placed. */
void router_start(Router *router, Head head, Rows source, const int64_t *sent);
/* The rows that come to this rank, from itself too. */
int64_t router_count_arrivals(const Router *router);
/* Says where rows go, by bin. `kept` are this rank's own. The call is then done once they are. */
void router_place(Router *router, Rows target, Rows kept, int64_t *received);
/* Does a bounded amount of work. */
RouterStatus router_turn(Router *router);
/* Whether a counter has changed since the latest turn. */
bool router_has_news(const Router *router);
/* Whether the call needs something that this bin's rank has not sent yet. */
bool router_awaits(const Router *router, int64_t bin);
