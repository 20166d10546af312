/* A messenger's memory, its polling and flushing, and its end. */
#include <string.h>

#include "peer.h"

/* Room for the header and the form beside a large buffer's payload. */
#define LARGE_CAPACITY (LARGE_BYTES + (16 << 10))
/* For a message this short, even malloc and the copy engine count. */
#define TINY_BYTES 256
/* Up to this size, malloc keeps freed memory without a system call. */
#define SMALL_BYTES (64 << 10)
#define MOST_SPARES 4
#define MOST_INLINE_WORDS 1024
/* What a rank sent before it abandoned the team still counts, if it arrives within this time. */
#define PARTING_SECONDS 0.5

void messenger_fail(Messenger *messenger, const char *why)
{
    messenger->failure = messenger->failure ? messenger->failure : why;
}

/* Memory */

void *messenger_allocate(Messenger *messenger, int64_t nbytes, bool zeroed)
{
    void *memory = zeroed ? calloc(1, (size_t)nbytes) : malloc((size_t)nbytes);
    if (!memory)
        messenger_fail(messenger, "there was no memory for a message");
    return memory;
}

Peer *new_peer(Messenger *messenger, int64_t rank)
{
    Peer *peer = messenger->peers[rank] = messenger_allocate(messenger, sizeof(Peer), true);
    if (peer)
        peer->rank = (int32_t)rank;
    return peer;
}

static SpareBuffers *spares_for(Messenger *messenger, int64_t nbytes)
{
    bool is_large = SMALL_BYTES < nbytes && nbytes <= LARGE_CAPACITY;
    return nbytes <= TINY_BYTES ? &messenger->tiny : is_large ? &messenger->large : NULL;
}

LinkBuffer *new_buffer(Messenger *messenger, int64_t nbytes)
{
    SpareBuffers *spare = spares_for(messenger, nbytes);
    LinkBuffer *buffer = spare ? spare->first : NULL;
    if (buffer) {
        spare->first = buffer->next;
        spare->count--;
    } else {
        int64_t room = !spare ? nbytes : spare == &messenger->tiny ? TINY_BYTES : LARGE_CAPACITY;
        buffer = messenger_allocate(messenger, (int64_t)sizeof *buffer + room, false);
    }
    if (buffer)
        *buffer = (LinkBuffer){.room = nbytes};
    return buffer;
}

void free_buffer(Messenger *messenger, LinkBuffer *buffer)
{
    SpareBuffers *spare = spares_for(messenger, buffer->room);
    if (!spare || spare->count == MOST_SPARES) {
        free(buffer);
        return;
    }
    buffer->next = spare->first;
    spare->first = buffer;
    spare->count++;
}

static void free_spare(SpareBuffers *spare)
{
    for (LinkBuffer *buffer; (buffer = spare->first); free(buffer))
        spare->first = buffer->next;
}

char *adjacent_bytes(Place place, int64_t nbytes)
{
    if (is_run(place.code))
        return place.base + place.code[0] + place.start;
    Cursor cursor;
    cursor_seek(&cursor, place);
    cursor_fill(&cursor);
    return cursor_run_left(&cursor) >= nbytes ? row_at(cursor.row, 0) + cursor.used : NULL;
}

static bool is_short_run(Place place, int64_t nbytes)
{
    return 0 < nbytes && nbytes <= TINY_BYTES && is_run(place.code);
}

void pack_bytes(char *target, Place source, int64_t nbytes)
{
    const int64_t run[] = {0, NODE_RUN, nbytes};
    if (is_short_run(source, nbytes))
        memcpy(target, adjacent_bytes(source, nbytes), (size_t)nbytes);
    else
        transfer_all(&(Transfer){{target, run, 0}, source, nbytes, 0});
}

void unpack_bytes(Place target, const char *source, int64_t nbytes, int64_t reduction)
{
    const int64_t run[] = {0, NODE_RUN, nbytes};
    if (reduction <= 0 && is_short_run(target, nbytes))
        memcpy(adjacent_bytes(target, nbytes), source, (size_t)nbytes);
    else
        transfer_all(&(Transfer){target, {(char *)source, run, 0}, nbytes, reduction});
}

/* Opening */

bool messenger_open(Messenger *messenger, Link *link, int64_t rank, int64_t size,
                    int64_t piece_bytes)
{
    /* Pieces are multiples of 128 bytes, so neither they nor their halves split an element. */
    int64_t room = link->max_message_bytes - (int64_t)sizeof(Header);
    int64_t words = min64(room / 64 * 2, MOST_INLINE_WORDS);
    *messenger = (Messenger){
        .link = link,
        .rank = rank,
        .size = size,
        .inline_bytes = (room - form_room(words)) / 128 * 128,
        .inline_words = words,
        .piece_bytes = (min64(piece_bytes, LARGE_BYTES) + 127) / 128 * 128,
        .lost = -1,
        .peers = calloc((size_t)size, sizeof(Peer *)),
        .last_control = &messenger->controls,
    };
    return messenger->peers;
}

bool messenger_attach(Messenger *messenger, int32_t key, char *address)
{
    int64_t at = messenger->segment_count;
    AttachedSegment *segments = realloc(messenger->segments, (size_t)(at + 1) * sizeof *segments);
    if (!segments)
        return false;
    for (; at && segments[at - 1].key > key; at--)
        segments[at] = segments[at - 1];
    segments[at] = (AttachedSegment){key, address};
    messenger->segments = segments;
    messenger->segment_count++;
    return true;
}

void messenger_detach(Messenger *messenger, int32_t key)
{
    int64_t kept = 0;
    for (int64_t i = 0; i < messenger->segment_count; i++)
        if (messenger->segments[i].key != key)
            messenger->segments[kept++] = messenger->segments[i];
    messenger->segment_count = kept;
}

/* Polling */

static bool is_idle(const Peer *peer)
{
    return !peer->waiting && !peer->sends.first && !peer->answers.first && !peer->backlog.first;
}

bool messenger_poll(Messenger *messenger)
{
    if (messenger->failure)
        return false;
    Link *link = messenger->link;
    const char *message = link->receive(link);
    if (message)
        take_message(messenger, (const Header *)message);
    bool moved = message;
    for (Peer **place = &messenger->busy, *peer; !messenger->failure && (peer = *place);) {
        moved |= advance_target(messenger, peer);
        moved |= advance_origin(messenger, peer);
        if (peer->abandoned_at && messenger->lost < 0 &&
            (!peer->backlog.first || os_now() - peer->abandoned_at > PARTING_SECONDS))
            messenger->lost = peer->rank;
        peer->is_busy = !is_idle(peer);
        if (!peer->is_busy)
            *place = peer->next_busy;
        else
            place = &peer->next_busy;
    }
    if (link->failure) {
        messenger->lost = messenger->lost < 0 ? link->lost : messenger->lost;
        messenger_fail(messenger, link->failure);
    }
    return moved;
}

Control *messenger_take_round(Messenger *messenger, int64_t sender, int32_t number)
{
    for (Control **place = &messenger->rounds, *control; (control = *place); place = &control->next)
        if (control->sender == sender && control->number == number) {
            *place = control->next;
            return control;
        }
    return NULL;
}

Control *messenger_take_control(Messenger *messenger)
{
    Control *control = messenger->controls;
    if (control && !(messenger->controls = control->next))
        messenger->last_control = &messenger->controls;
    return control;
}

/* Completing */

static Ticket ask_for_report(Messenger *messenger, const Peer *peer)
{
    Operation question = {.kind = OPERATION_READ, .rank = peer->rank, .slot = NO_SLOT};
    return messenger_submit(messenger, &question);
}

static void flush_peer(Messenger *messenger, Peer *peer)
{
    if (peer->flushed >= peer->latest_data)
        return;
    bool is_issued = messenger_has_reached(messenger, peer->rank, peer->latest_data, STAGE_ISSUED);
    bool is_confirmed = is_issued && peer->sent - peer->data_sent >= peer->sent - peer->confirmed;
    peer->flushed = is_confirmed ? peer->latest_data : ask_for_report(messenger, peer);
}

void messenger_flush(Messenger *messenger, int64_t rank)
{
    for (Peer *peer = messenger->dirty; peer; peer = peer->next_dirty)
        if (rank == ANY_RANK || rank == peer->rank)
            flush_peer(messenger, peer);
}

int64_t messenger_unflushed(Messenger *messenger, int64_t rank)
{
    for (Peer **place = &messenger->dirty, *peer; (peer = *place);) {
        if (!messenger_has_reached(messenger, peer->rank, peer->flushed, STAGE_ENDED)) {
            if (rank == ANY_RANK || rank == peer->rank)
                return peer->rank;
        } else if (peer->flushed >= peer->latest_data) {
            peer->is_dirty = false;
            *place = peer->next_dirty;
            continue;
        }
        place = &peer->next_dirty;
    }
    return -1;
}

bool messenger_settle(Messenger *messenger, int64_t rank)
{
    if (messenger->failure)
        return false;
    bool is_settled = true;
    int64_t end = rank == ANY_RANK ? messenger->size : rank + 1;
    for (int64_t each = rank == ANY_RANK ? 0 : rank; each < end; each++) {
        const Peer *peer = messenger->peers[each];
        if (!peer)
            continue;
        bool has_ended = messenger_has_reached(messenger, each, peer->submitted, STAGE_ENDED);
        bool is_confirmed = peer->confirmed == peer->sent;
        if (has_ended && !is_confirmed)
            ask_for_report(messenger, peer);
        is_settled &= has_ended && is_confirmed;
    }
    return is_settled;
}

/* Ending */

bool messenger_close(Messenger *messenger)
{
    /* Ranks that have exchanged messages end with one more, so that none is left unreceived. */
    bool is_over = !messenger->busy;
    for (int64_t rank = 0; rank < messenger->size && (is_over || !messenger->is_closing); rank++) {
        Peer *peer = messenger->peers[rank];
        if (peer && !messenger->is_closing)
            send_bare(messenger, peer, MESSAGE_CLOSED);
        is_over &= !peer || peer->has_closed;
    }
    messenger->is_closing = true;
    return is_over && !messenger->busy;
}

void messenger_abandon(Messenger *messenger)
{
    for (int64_t rank = 0; rank < messenger->size && messenger->lost < 0; rank++) {
        Peer *peer = rank == messenger->rank ? NULL : peer_of(messenger, rank);
        if (peer && !messenger->link->failure)
            send_bare(messenger, peer, MESSAGE_ABANDONED);
    }
}

/* Frees a buffer, unless the link is still using it. Whether it is. */
static bool let_go(Messenger *messenger, LinkBuffer *buffer, LinkRequest request, bool is_receive)
{
    Link *link = messenger->link;
    bool in_use = request && !link->has_ended(link, request);
    if (in_use)
        link->give_up(link, request, is_receive);
    else
        free(buffer);
    return in_use;
}

static bool free_peer(Messenger *messenger, Peer *peer)
{
    bool is_receiving = peer->applying == APPLYING_PAYLOAD;
    bool in_use = let_go(messenger, peer->scratch, peer->request, is_receiving);
    /* The link may be receiving into either. */
    if (!in_use) {
        free(peer->control);
        for (int i = 0; peer->layouts && i < LAYOUTS; i++)
            free(peer->layouts[i]);
    }
    for (LinkBuffer *buffer; peer->sends.first && (buffer = dequeue(&peer->sends));)
        in_use |= let_go(messenger, buffer, buffer->request, false);
    for (LinkBuffer *buffer; peer->answers.first && (buffer = dequeue(&peer->answers));)
        in_use |= let_go(messenger, buffer, buffer->request, true);
    for (LinkBuffer *buffer; peer->backlog.first && (buffer = dequeue(&peer->backlog));)
        in_use |= let_go(messenger, buffer, buffer->request, true);
    for (Waiting *waiting; (waiting = peer->waiting); free(waiting))
        peer->waiting = waiting->next;
    free(peer->layouts);
    free(peer->sent_layouts);
    free(peer);
    return in_use;
}

bool messenger_stop(Messenger *messenger)
{
    messenger_fail(messenger, "the team is closed");
    bool in_use = false;
    for (int64_t rank = 0; rank < messenger->size; rank++)
        in_use |= messenger->peers[rank] && free_peer(messenger, messenger->peers[rank]);
    for (Control *control; (control = messenger->rounds); free(control))
        messenger->rounds = control->next;
    for (Control *control; (control = messenger_take_control(messenger));)
        free(control);
    free_spare(&messenger->tiny);
    free_spare(&messenger->large);
    free(messenger->peers);
    free(messenger->segments);
    messenger->peers = NULL;
    messenger->segments = NULL;
    messenger->busy = messenger->dirty = NULL;
    messenger->size = messenger->segment_count = 0;
    return in_use;
}
