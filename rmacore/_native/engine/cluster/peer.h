/* The inside of a messenger: the message format, and what it knows of each peer. */
#pragma once

#include <stdlib.h>

#include "messenger.h"

/* Messages that a rank may not have applied yet. About 64 unreceived messages stop all of MPICH's
 * traffic on a connection, the application's too, and each may have a payload behind it. */
#define CREDIT 24
/* The most that a piece of packed data holds. */
#define LARGE_BYTES (1 << 20)
/* What a rank's buffers hold, of packed data on its way out and of data to be unpacked. */
#define BUFFERED_BYTES (2 << 20)
/* The long forms that a peer remembers. The first is for one that will not come again. */
#define LAYOUTS 257
#define NO_LAYOUT (-1)

enum {
    MESSAGE_DEFINE = OPERATION_CONTROL + 1, /* part of a long form; with no bytes, forgets it */
    /* These need no credit, and overtake what waits to be applied. */
    MESSAGE_REPLY,
    MESSAGE_REPORT,
    MESSAGE_CLOSED,
    MESSAGE_ABANDONED,
};

/* Any form follows it, and then any payload, each from a multiple of 16 bytes.
 *
 * `applied` is both the credit for flow control and the proof of completion, so two-way traffic
 * needs no acknowledgements. benchmarks/mirror.py has the same fields. */
typedef struct {
    int32_t sender;
    uint32_t applied; /* how many of the receiver's messages the sender has applied */
    uint8_t kind;
    bool is_apart; /* the payload and the answer travel by themselves, on their channels */
    int16_t layout;
    int32_t detail, key, slot;
    int32_t nbytes;
    int32_t words;  /* of the form. With none and no layout, the bytes are adjacent */
    int64_t offset; /* in the segment; or the whole length of control data or a long form */
    int64_t start;  /* among the form's bytes; or, if there are none, the amount of a signal */
} Header;

_Static_assert(sizeof(Header) % 16 == 0, "payloads are aligned for any element");

static inline bool asks(int kind) { return kind == OPERATION_READ || kind == OPERATION_FETCH; }
static inline int64_t form_room(int64_t words) { return (words + 1) / 2 * 16; }
static inline char *body_of(const Header *header)
{
    return (char *)(header + 1) + form_room(header->words);
}

static inline int64_t payload_bytes(const Header *header)
{
    if (header->kind == OPERATION_FETCH && header->detail >> 8 == FETCH_COMPARE_SWAP)
        return 2 * (int64_t)header->nbytes;
    return header->kind == OPERATION_READ ? 0 : header->nbytes;
}

/* Memory that the link sends from or receives into, with the request that does so. */
struct LinkBuffer {
    LinkBuffer *next;
    LinkRequest request;
    Ticket ticket;  /* 0 for a reply or a report */
    Counter *done;
    int64_t room;   /* what was asked for */
    bool is_source; /* the request reads the operation's own source, and not `data` */
    bool is_placed; /* an answer or a payload that is in its place, or on its way there */
    Place place;    /* where an answer goes */
    int64_t nbytes;
    _Alignas(16) char data[];
};

typedef struct {
    LinkBuffer *first, *last;
} BufferQueue;

static inline void enqueue(BufferQueue *queue, LinkBuffer *buffer)
{
    buffer->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = buffer;
    queue->last = buffer;
}

static inline LinkBuffer *dequeue(BufferQueue *queue)
{
    LinkBuffer *buffer = queue->first;
    queue->first = buffer->next;
    return buffer;
}

/* An operation that the link does not have all of yet. */
typedef struct Waiting {
    struct Waiting *next;
    Operation operation;
    Ticket ticket;
    int64_t issued;  /* bytes of its data */
    int64_t defined; /* bytes of its long form */
    int16_t layout;
    int64_t copies[];
} Waiting;

/* A long form that a peer holds for this rank. */
typedef struct {
    char digest[DIGEST_BYTES];
    int64_t nbytes;
    Ticket used;
} SentLayout;

struct Peer {
    int32_t rank;
    bool is_busy, is_dirty, has_closed;
    double abandoned_at; /* 0 unless it has */
    Peer *next_busy, *next_dirty;

    /* As an origin. The counts of messages wrap. */
    uint32_t sent, confirmed;
    uint32_t data_sent; /* up to the latest that a flush must cover */
    Ticket submitted, latest_data, flushed;
    Waiting *waiting, *last_waiting;
    BufferQueue sends, answers;
    int64_t piece_count; /* of the buffers among those that are not short */
    SentLayout *sent_layouts;

    /* As a target */
    uint32_t applied, reported;
    BufferQueue backlog; /* copies of messages; the first is being applied */
    enum { APPLYING_NOTHING, APPLYING_PAYLOAD, APPLYING_REPLY } applying;
    LinkRequest request;
    LinkBuffer *scratch;
    Control *control; /* in part */
    int64_t **layouts;
};

/* These return NULL, and fail the messenger, if there is no memory. */
void *messenger_allocate(Messenger *messenger, int64_t nbytes, bool zeroed);
Peer *new_peer(Messenger *messenger, int64_t rank);
LinkBuffer *new_buffer(Messenger *messenger, int64_t nbytes);
void free_buffer(Messenger *messenger, LinkBuffer *buffer);

static inline Peer *peer_of(Messenger *messenger, int64_t rank)
{
    return messenger->peers[rank] ? messenger->peers[rank] : new_peer(messenger, rank);
}

static inline void mark_busy(Messenger *messenger, Peer *peer)
{
    if (peer->is_busy)
        return;
    peer->is_busy = true;
    peer->next_busy = messenger->busy;
    messenger->busy = peer;
}

/* Never once the link has failed, since the request may be what it could not do. */
static inline bool request_has_ended(Messenger *messenger, LinkRequest *request)
{
    if (*request && messenger->link->has_ended(messenger->link, *request))
        *request = 0;
    return !*request && !messenger->link->failure;
}

/* The address of the next `nbytes` bytes, if they are adjacent; else NULL. */
char *adjacent_bytes(Place place, int64_t nbytes);
void pack_bytes(char *target, Place source, int64_t nbytes);
void unpack_bytes(Place target, const char *source, int64_t nbytes, int64_t reduction);

/* origin.c */

/* A buffer that begins with this header, and has room for its form and `payload` bytes. */
LinkBuffer *new_message(Messenger *messenger, Header header, int64_t payload);
/* Both take the buffer over. */
void send_message(Messenger *messenger, Peer *peer, LinkBuffer *message, int64_t payload);
void send_bare(Messenger *messenger, Peer *peer, int kind);
void take_reply(Messenger *messenger, Peer *peer, const Header *header);
bool advance_origin(Messenger *messenger, Peer *peer);

/* target.c */

void take_message(Messenger *messenger, const Header *header);
bool advance_target(Messenger *messenger, Peer *peer);
