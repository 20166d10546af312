/* Applies each peer's messages, in order. */
#include <string.h>

#include "peer.h"

/* Unless a message goes the other way first, a report of what was applied follows so many. */
#define REPORT (CREDIT / 2)
#define STALL_SECONDS 0.01

static char *segment_address(const Messenger *messenger, int32_t key)
{
    const AttachedSegment *low = messenger->segments;
    for (int64_t count = messenger->segment_count; count;) {
        const AttachedSegment *middle = low + count / 2;
        if (middle->key == key)
            return middle->address;
        low = middle->key < key ? middle + 1 : low;
        count = middle->key < key ? count - count / 2 - 1 : count / 2;
    }
    return NULL;
}

/* Makes room for a long form or for control data, whose first part this is. */
static void begin_whole(Messenger *messenger, Peer *peer, const Header *header)
{
    if (header->kind == OPERATION_CONTROL) {
        Control *control = peer->control =
            messenger_allocate(messenger, (int64_t)sizeof(Control) + header->offset, false);
        if (control)
            *control = (Control){NULL, peer->rank, header->detail, header->key, header->offset};
    } else if (peer->layouts ||
               (peer->layouts = messenger_allocate(messenger, LAYOUTS * sizeof(int64_t *), true))) {
        free(peer->layouts[header->layout]);
        peer->layouts[header->layout] =
            header->offset ? messenger_allocate(messenger, header->offset, false) : NULL;
    }
}

static void deliver_control(Messenger *messenger, Peer *peer)
{
    Control *control = peer->control;
    peer->control = NULL;
    if (control->topic == TOPIC_ROUND) {
        control->next = messenger->rounds;
        messenger->rounds = control;
    } else {
        *messenger->last_control = control;
        messenger->last_control = &control->next;
    }
}

/* The bytes that a message names, with no base if they are to be discarded. `run` holds a form. */
static Place place_of(Messenger *messenger, const Peer *peer, const Header *header, int64_t run[3])
{
    run[0] = 0;
    run[1 + NODE_KIND] = NODE_RUN;
    run[1 + NODE_BYTES] = header->nbytes;
    if (header->kind == OPERATION_CONTROL)
        return (Place){peer->control->data + header->start, run, 0};
    if (!header->nbytes)
        return (Place){NULL, run, 0};
    if (header->kind == MESSAGE_DEFINE)
        return (Place){(char *)peer->layouts[header->layout] + header->start, run, 0};
    char *segment = segment_address(messenger, header->key);
    if (!segment) {
        if (header->key >= 0)
            messenger_fail(messenger, "a message came for a window that is closed");
        return (Place){NULL, run, 0};
    }
    if (!header->words && header->layout == NO_LAYOUT)
        return (Place){segment + header->offset + header->start, run, 0};
    const int64_t *code =
        header->words ? (const int64_t *)(header + 1) : peer->layouts[header->layout];
    return (Place){segment + header->offset - code[0], code, header->start};
}

static int64_t reduction_of(const Header *header)
{
    return header->kind == OPERATION_WRITE ? header->detail : 0;
}

/* Does a read or an atomic, whose answer goes to `answer`. That may be the payload. */
static void answer_into(char *answer, const Header *header, Place place, const char *payload)
{
    if (header->kind == OPERATION_READ) {
        pack_bytes(answer, place, header->nbytes);
        return;
    }
    memmove(answer, payload, (size_t)header->nbytes);
    fetch_elements(place, header->nbytes, header->detail & 0xff, (FetchOp)(header->detail >> 8),
                   answer, payload + header->nbytes);
}

/* Counts a message as applied, and raises its flag. `reply` then leaves, if there is one. */
static void finish(Messenger *messenger, Peer *peer, const Header *header, LinkBuffer *reply)
{
    if (header->kind == OPERATION_CONTROL && header->start + header->nbytes == header->offset)
        deliver_control(messenger, peer);
    if (header->slot != NO_SLOT)
        atomic_fetch_add((Counter *)(messenger->counters + (int64_t)header->slot * COUNTER_BYTES),
                         header->nbytes ? 1 : (uint64_t)header->start);
    doorbell_ring(messenger->bell);
    peer->applied++;
    if (reply)
        send_message(messenger, peer, reply, header->nbytes);
    else if (peer->applied - peer->reported >= REPORT && !messenger->is_closing)
        send_bare(messenger, peer, MESSAGE_REPORT);
}

static void apply_whole(Messenger *messenger, Peer *peer, const Header *header, Place place)
{
    LinkBuffer *reply = NULL;
    if (asks(header->kind)) {
        Header replying = {.kind = MESSAGE_REPLY, .nbytes = header->nbytes};
        if (!(reply = new_message(messenger, replying, header->nbytes)))
            return;
        answer_into(body_of((Header *)reply->data), header, place, body_of(header));
    } else if (place.base) {
        unpack_bytes(place, body_of(header), header->nbytes, reduction_of(header));
    }
    finish(messenger, peer, header, reply);
}

/* Messages whose data travels apart */

static void send_answer(Messenger *messenger, Peer *peer, const char *answer, int64_t nbytes)
{
    Link *link = messenger->link;
    peer->request = link->send(link, peer->rank, CHANNEL_REPLIES, answer, nbytes);
    peer->applying = APPLYING_REPLY;
}

/* Senders that have stalled may hold all the buffers, and must not stop the others for long. */
static bool may_take_scratch(Messenger *messenger)
{
    double now = os_now();
    if (messenger->unpacking_bytes >= BUFFERED_BYTES &&
        now < messenger->scratch_taken_at + STALL_SECONDS)
        return false;
    messenger->scratch_taken_at = now;
    return true;
}

/* False if it must wait for a buffer. */
static bool begin_apart(Messenger *messenger, Peer *peer, const Header *header, Place place)
{
    bool is_copy = place.base && header->kind != OPERATION_FETCH && reduction_of(header) <= 0;
    char *data = is_copy ? adjacent_bytes(place, header->nbytes) : NULL;
    int64_t payload = payload_bytes(header);
    if (!data) {
        if (!may_take_scratch(messenger) ||
            !(peer->scratch = new_buffer(messenger, payload ? payload : header->nbytes)))
            return false;
        messenger->unpacking_bytes += peer->scratch->room;
        data = peer->scratch->data;
        if (header->kind == OPERATION_READ)
            pack_bytes(data, place, header->nbytes);
    }
    if (header->kind == OPERATION_READ) {
        send_answer(messenger, peer, data, header->nbytes);
    } else {
        Link *link = messenger->link;
        peer->request = link->receive_into(link, peer->rank, CHANNEL_PAYLOADS, data, payload);
        peer->applying = APPLYING_PAYLOAD;
    }
    return true;
}

static bool continue_apart(Messenger *messenger, Peer *peer, const Header *header, Place place)
{
    if (!request_has_ended(messenger, &peer->request))
        return false;
    char *scratch = peer->scratch ? peer->scratch->data : NULL;
    if (peer->applying == APPLYING_PAYLOAD && header->kind == OPERATION_FETCH) {
        answer_into(scratch, header, place, scratch);
        send_answer(messenger, peer, scratch, header->nbytes);
        return continue_apart(messenger, peer, header, place);
    }
    if (scratch) {
        if (peer->applying == APPLYING_PAYLOAD && place.base)
            unpack_bytes(place, scratch, header->nbytes, reduction_of(header));
        messenger->unpacking_bytes -= peer->scratch->room;
        free_buffer(messenger, peer->scratch);
        peer->scratch = NULL;
    }
    peer->applying = APPLYING_NOTHING;
    finish(messenger, peer, header, NULL);
    return true;
}

/* Does what can be done for a peer's next message. True once it has been applied. */
static bool apply(Messenger *messenger, Peer *peer, const Header *header)
{
    bool is_new = peer->applying == APPLYING_NOTHING;
    if (is_new && header->kind >= OPERATION_CONTROL && !header->start)
        begin_whole(messenger, peer, header);
    int64_t run[3];
    Place place = messenger->failure ? (Place){0} : place_of(messenger, peer, header, run);
    if (messenger->failure)
        return false;
    if (!header->is_apart) {
        apply_whole(messenger, peer, header, place);
        return true;
    }
    return (!is_new || begin_apart(messenger, peer, header, place)) &&
           continue_apart(messenger, peer, header, place);
}

void take_message(Messenger *messenger, const Header *header)
{
    Peer *peer = peer_of(messenger, header->sender);
    if (!peer)
        return;
    peer->confirmed = header->applied;
    switch (header->kind) {
    case MESSAGE_REPLY:
        take_reply(messenger, peer, header);
        return;
    case MESSAGE_CLOSED:
        peer->has_closed = true;
        return;
    case MESSAGE_ABANDONED:
        peer->abandoned_at = os_now();
        mark_busy(messenger, peer);
        return;
    case MESSAGE_REPORT:
        return;
    }
    if (!peer->backlog.first && apply(messenger, peer, header))
        return;
    int64_t carried = header->is_apart ? 0 : payload_bytes(header);
    int64_t length = body_of(header) + carried - (char *)header;
    LinkBuffer *copy = new_buffer(messenger, length);
    if (copy) {
        memcpy(copy->data, header, (size_t)length);
        enqueue(&peer->backlog, copy);
        mark_busy(messenger, peer);
    }
}

/* Where a write's payload goes, if it can be received there. */
static char *landing_place(Messenger *messenger, const Peer *peer, const Header *header)
{
    if (header->kind != OPERATION_WRITE || !header->is_apart || header->detail > 0)
        return NULL;
    int64_t run[3];
    Place place = place_of(messenger, peer, header, run);
    return place.base ? adjacent_bytes(place, header->nbytes) : NULL;
}

/* Begins the receives of the writes that follow the current one, so that their handshakes overlap
 * it. They count in their turn. Since each lies beyond the last, no byte shows the difference. */
static void receive_ahead(Messenger *messenger, Peer *peer)
{
    LinkBuffer *last = peer->backlog.first;
    if (!last || peer->applying != APPLYING_PAYLOAD)
        return;
    while (last->next && last->next->is_placed)
        last = last->next;
    const Header *header = (Header *)last->data;
    char *begun = last->next ? landing_place(messenger, peer, header) : NULL;
    for (LinkBuffer *next = last->next; begun && next; next = next->next) {
        const char *end = begun + header->nbytes;
        header = (Header *)next->data;
        char *data = landing_place(messenger, peer, header);
        if (!data || data < end)
            return;
        next->request = messenger->link->receive_into(messenger->link, peer->rank, CHANNEL_PAYLOADS,
                                                      data, header->nbytes);
        next->is_placed = true;
        begun = data;
    }
}

bool advance_target(Messenger *messenger, Peer *peer)
{
    bool moved = false;
    for (LinkBuffer *first; (first = peer->backlog.first); moved = true) {
        if (first->is_placed) {
            peer->applying = APPLYING_PAYLOAD;
            peer->request = first->request;
            first->is_placed = false;
            first->request = 0;
        }
        if (!apply(messenger, peer, (Header *)first->data))
            break;
        free_buffer(messenger, dequeue(&peer->backlog));
    }
    if (!messenger->failure)
        receive_ahead(messenger, peer);
    return moved;
}
