/* Cuts operations into messages, and follows them until they have ended. */
#include <string.h>

#include "peer.h"

/* The packed pieces that are on their way to one peer: enough that packing overlaps sending. */
#define DEPTH 2
/* Only the credits limit messages that are no longer than this. */
#define SHORT_BYTES 4096
/* Data that moves in place is cut only so that a long transfer shows signs of progress. */
#define IN_PLACE_BYTES (16 << 20)
/* From this length on, a message for each run takes less time than packing. */
#define LONG_RUN_BYTES (128 << 10)
/* What one rank may have another remember. A single larger form is kept alone. */
#define LAYOUT_BYTES (16 << 20)

static bool has_credit(const Peer *peer) { return peer->sent - peer->confirmed < CREDIT; }

static bool has_long_form(const Messenger *messenger, const Operation *operation)
{
    return operation->nbytes && operation->there_words > messenger->inline_words;
}

/* Sending */

LinkBuffer *new_message(Messenger *messenger, Header header, int64_t payload)
{
    LinkBuffer *message =
        new_buffer(messenger, (int64_t)sizeof header + form_room(header.words) + payload);
    if (message)
        *(Header *)message->data = header;
    return message;
}

static void hold(Messenger *messenger, Peer *peer, BufferQueue *queue, LinkBuffer *buffer)
{
    peer->piece_count += buffer->room > SHORT_BYTES;
    messenger->packed_bytes += buffer->room;
    enqueue(queue, buffer);
    mark_busy(messenger, peer);
}

static void retire(Messenger *messenger, LinkBuffer *buffer)
{
    if (buffer->done)
        counter_add(buffer->done, 1, messenger->bell);
    free_buffer(messenger, buffer);
}

static void retire_first(Messenger *messenger, Peer *peer, BufferQueue *queue)
{
    LinkBuffer *buffer = dequeue(queue);
    peer->piece_count -= buffer->room > SHORT_BYTES;
    messenger->packed_bytes -= buffer->room;
    retire(messenger, buffer);
}

static void send_on(Messenger *messenger, Peer *peer, LinkChannel channel, LinkBuffer *buffer,
                    const char *data, int64_t nbytes)
{
    buffer->request = messenger->link->send(messenger->link, peer->rank, channel, data, nbytes);
    if (buffer->request || peer->sends.first || messenger->link->failure)
        hold(messenger, peer, &peer->sends, buffer);
    else
        retire(messenger, buffer);
}

void send_message(Messenger *messenger, Peer *peer, LinkBuffer *message, int64_t payload)
{
    Header *header = (Header *)message->data;
    header->sender = (int32_t)messenger->rank;
    header->applied = peer->reported = peer->applied;
    peer->sent += header->kind < MESSAGE_REPLY;
    send_on(messenger, peer, CHANNEL_MESSAGES, message, message->data,
            body_of(header) + payload - message->data);
}

void send_bare(Messenger *messenger, Peer *peer, int kind)
{
    LinkBuffer *message = new_message(messenger, (Header){.kind = (uint8_t)kind}, 0);
    if (message)
        send_message(messenger, peer, message, 0);
}

/* Pieces */

typedef struct {
    Header header;
    Place here;
    char *adjacent; /* its bytes, if the link may move them where they lie */
    Ticket ticket;
    Counter *done;
} Piece;

/* Readies the place of an answer, before its question leaves. */
static bool expect_answer(Messenger *messenger, Peer *peer, const Piece *piece, int64_t words)
{
    const Header *header = &piece->header;
    bool unpacks = header->is_apart && !piece->adjacent;
    int64_t room = unpacks ? (header->nbytes + 15) / 16 * 16 : 0;
    LinkBuffer *answer = new_buffer(messenger, room + words * (int64_t)sizeof(int64_t));
    if (!answer)
        return false;
    answer->ticket = piece->ticket;
    answer->done = piece->done;
    answer->place = piece->here;
    answer->nbytes = unpacks ? header->nbytes : 0;
    if (words)
        answer->place.code = memcpy(answer->data + room, piece->here.code, (size_t)words * 8);
    if (header->is_apart) {
        answer->request =
            messenger->link->receive_into(messenger->link, peer->rank, CHANNEL_REPLIES,
                                          unpacks ? answer->data : piece->adjacent, header->nbytes);
        answer->is_placed = true;
    }
    hold(messenger, peer, &peer->answers, answer);
    return true;
}

static void fill_payload(char *payload, const Piece *piece, const char *expected)
{
    pack_bytes(payload, piece->here, piece->header.nbytes);
    if (expected)
        memcpy(payload + piece->header.nbytes, expected, (size_t)piece->header.nbytes);
}

static bool send_piece(Messenger *messenger, Peer *peer, const Piece *piece, const int64_t *code,
                       const char *expected)
{
    const Header *header = &piece->header;
    int64_t payload = payload_bytes(header), carried = header->is_apart ? 0 : payload;
    LinkBuffer *message = new_message(messenger, *header, carried), *apart = NULL;
    if (!message)
        return false;
    if (header->words)
        memcpy(message->data + sizeof *header, code, (size_t)header->words * sizeof *code);
    bool in_place = piece->adjacent && header->kind == OPERATION_WRITE;
    if (carried) {
        fill_payload(body_of((Header *)message->data), piece, expected);
    } else if (payload && !(apart = new_buffer(messenger, in_place ? 0 : payload))) {
        free_buffer(messenger, message);
        return false;
    }
    message->ticket = piece->ticket;
    (apart ? apart : message)->done = asks(header->kind) ? NULL : piece->done;
    /* The header goes first, so that the target has the receive ready while this rank packs. */
    send_message(messenger, peer, message, carried);
    if (apart) {
        apart->ticket = piece->ticket;
        apart->is_source = in_place;
        if (!in_place)
            fill_payload(apart->data, piece, expected);
        send_on(messenger, peer, CHANNEL_PAYLOADS, apart, in_place ? piece->adjacent : apart->data,
                payload);
    }
    return true;
}

/* Fills in the length of a piece, and how it travels. False if it must wait for a buffer.
 * `most` is 0, a further limit, or IN_PLACE_BYTES for data that needs no buffer at either end. */
static bool cut(const Messenger *messenger, const Peer *peer, Piece *piece, int64_t left,
                int64_t most)
{
    Header *header = &piece->header;
    /* Peers that make no progress may hold all the buffers, and must not stop the others. */
    bool is_short_of_buffers = messenger->packed_bytes >= BUFFERED_BYTES;
    if (most != IN_PLACE_BYTES) {
        most = most ? min64(most, messenger->piece_bytes) : messenger->piece_bytes;
        if (is_short_of_buffers || !messenger->link->receive_into)
            most = min64(most, messenger->inline_bytes);
        if (header->kind == OPERATION_CONTROL && most < messenger->inline_bytes)
            most = messenger->inline_bytes;
    }
    /* The expected values of a compare-and-swap take the other half. */
    int64_t parts = header->kind == OPERATION_FETCH ? 2 : 1;
    header->nbytes = (int32_t)min64(left, most / parts);
    header->is_apart = header->nbytes * parts > messenger->inline_bytes;
    piece->adjacent = header->is_apart ? adjacent_bytes(piece->here, header->nbytes) : NULL;
    return header->nbytes <= SHORT_BYTES || peer->piece_count < (is_short_of_buffers ? 1 : DEPTH);
}

/* Long forms */

static int least_recent_layout(const Peer *peer, bool is_taken)
{
    int found = 0;
    for (int i = 1; i < LAYOUTS; i++) {
        const SentLayout *layout = &peer->sent_layouts[i];
        bool is_older = !found || layout->used < peer->sent_layouts[found].used;
        if (is_older && (layout->nbytes || !is_taken))
            found = i;
    }
    return found;
}

/* Finds the form among the peer's, or else a number to give it. False if that must wait. */
static bool choose_layout(Messenger *messenger, Peer *peer, Waiting *waiting, int64_t nbytes)
{
    const char *digest = waiting->operation.digest;
    if (!digest) {
        waiting->layout = 0;
        return true;
    }
    if (!peer->sent_layouts &&
        !(peer->sent_layouts = messenger_allocate(messenger, LAYOUTS * sizeof(SentLayout), true)))
        return false;
    int64_t held = 0;
    for (int i = 1; i < LAYOUTS; i++) {
        SentLayout *layout = &peer->sent_layouts[i];
        if (layout->nbytes && !memcmp(layout->digest, digest, DIGEST_BYTES)) {
            layout->used = waiting->ticket;
            waiting->layout = (int16_t)i;
            waiting->defined = nbytes;
            return true;
        }
        held += layout->nbytes;
    }
    while (held && held + nbytes > LAYOUT_BYTES) {
        int oldest = least_recent_layout(peer, true);
        Piece forget = {{.kind = MESSAGE_DEFINE, .layout = (int16_t)oldest, .slot = NO_SLOT}};
        if (!has_credit(peer) || !send_piece(messenger, peer, &forget, NULL, NULL))
            return false;
        held -= peer->sent_layouts[oldest].nbytes;
        peer->sent_layouts[oldest] = (SentLayout){0};
    }
    waiting->layout = (int16_t)least_recent_layout(peer, false);
    SentLayout *layout = &peer->sent_layouts[waiting->layout];
    memcpy(layout->digest, digest, DIGEST_BYTES);
    layout->nbytes = nbytes;
    layout->used = waiting->ticket;
    return true;
}

static bool define_layout(Messenger *messenger, Peer *peer, Waiting *waiting)
{
    const Operation *operation = &waiting->operation;
    int64_t nbytes = operation->there_words * (int64_t)sizeof(int64_t);
    const int64_t run[] = {0, NODE_RUN, nbytes};
    if (waiting->layout == NO_LAYOUT && !choose_layout(messenger, peer, waiting, nbytes))
        return false;
    while (waiting->defined < nbytes) {
        Piece piece = {
            .header = {.kind = MESSAGE_DEFINE, .layout = waiting->layout, .slot = NO_SLOT,
                       .offset = nbytes, .start = waiting->defined},
            .here = {(char *)operation->there.code, run, waiting->defined},
            .ticket = waiting->ticket,
        };
        if (!has_credit(peer) || !cut(messenger, peer, &piece, nbytes - waiting->defined, 0) ||
            !send_piece(messenger, peer, &piece, NULL, NULL))
            return false;
        waiting->defined += piece.header.nbytes;
    }
    return true;
}

/* Operations */

static Header header_of(const Waiting *waiting)
{
    const Operation *operation = &waiting->operation;
    Header header = {.kind = (uint8_t)operation->kind, .layout = waiting->layout,
                     .detail = operation->detail, .key = operation->key, .slot = NO_SLOT};
    if (operation->kind == OPERATION_CONTROL) {
        header.offset = operation->nbytes;
        header.start = waiting->issued;
    } else if (!operation->nbytes) {
        header.start = (int64_t)operation->amount;
    } else {
        header.offset = (int64_t)(intptr_t)operation->there.base + operation->there.code[0];
        header.start = operation->there.start + waiting->issued;
        if (header.layout == NO_LAYOUT && !is_run(operation->there.code))
            header.words = (int32_t)operation->there_words;
    }
    return header;
}

/* Whether one side of a write is in a long run from here on. If so, `nbytes` ends with that. */
static bool stop_at_run_end(Place place, int64_t issued, int64_t *nbytes)
{
    if (is_run(place.code))
        return true;
    if (form_bytes(place.code) < LONG_RUN_BYTES)
        return false;
    /* Only lengths matter, so any address serves as the base. */
    Cursor cursor;
    cursor_seek(&cursor, (Place){(char *)place.code, place.code, place.start + issued});
    if (cursor.length < LONG_RUN_BYTES)
        return false;
    *nbytes = min64(*nbytes, cursor_run_left(&cursor));
    return true;
}

/* Whether the next piece needs no buffer at either end. To that end it may shorten `nbytes`. */
static bool moves_in_place(const Waiting *waiting, int64_t *nbytes)
{
    const Operation *operation = &waiting->operation;
    if (!*nbytes || operation->kind > OPERATION_READ || operation->detail > 0)
        return false;
    /* A target answers reads one at a time, so more pieces would cost more round trips. */
    if (operation->kind == OPERATION_READ)
        return is_run(operation->here.code) && is_run(operation->there.code);
    return stop_at_run_end(operation->here, waiting->issued, nbytes) &&
           stop_at_run_end(operation->there, waiting->issued, nbytes);
}

/* Gives the link as much of an operation as there are credits and buffers for. True if all. */
static bool issue(Messenger *messenger, Peer *peer, Waiting *waiting)
{
    const Operation *operation = &waiting->operation;
    if (has_long_form(messenger, operation) && !define_layout(messenger, peer, waiting))
        return false;
    do {
        if (!has_credit(peer))
            return false;
        Piece piece = {header_of(waiting), operation->here, NULL, waiting->ticket, NULL};
        piece.here.start += waiting->issued;
        int64_t left = operation->nbytes - waiting->issued, nbytes = left;
        bool in_place = messenger->link->receive_into && moves_in_place(waiting, &nbytes);
        int64_t most = in_place ? IN_PLACE_BYTES : operation->piece_bytes;
        if (!cut(messenger, peer, &piece, nbytes, most))
            return false;
        if (piece.header.nbytes == left) {
            piece.header.slot = operation->slot;
            piece.done = operation->done;
        }
        const char *expected = operation->expected ? operation->expected + waiting->issued : NULL;
        if ((asks(operation->kind) &&
             !expect_answer(messenger, peer, &piece, operation->here_words)) ||
            !send_piece(messenger, peer, &piece, operation->there.code, expected))
            return false;
        waiting->issued += piece.header.nbytes;
    } while (waiting->issued < operation->nbytes);
    if (waiting->ticket <= peer->latest_data)
        peer->data_sent = peer->sent;
    return true;
}

/* Queues the rest of an operation, with copies of what its caller does not keep. */
static void keep_waiting(Messenger *messenger, Peer *peer, const Waiting *given)
{
    const Operation *operation = &given->operation;
    int64_t here = operation->here_words;
    bool has_short_form = operation->nbytes && !has_long_form(messenger, operation);
    int64_t there = has_short_form ? operation->there_words : 0;
    int64_t data = operation->kind == OPERATION_CONTROL ? operation->nbytes : 0;
    Waiting *waiting =
        messenger_allocate(messenger, (int64_t)sizeof *waiting + 8 * (here + there) + data, false);
    if (!waiting)
        return;
    *waiting = *given;
    Operation *kept = &waiting->operation;
    if (here)
        kept->here.code = memcpy(waiting->copies, operation->here.code, (size_t)here * 8);
    if (there)
        kept->there.code = memcpy(waiting->copies + here, operation->there.code, (size_t)there * 8);
    if (data)
        kept->here.base = memcpy(waiting->copies + here + there, operation->here.base,
                                 (size_t)data);
    *(peer->waiting ? &peer->last_waiting->next : &peer->waiting) = waiting;
    peer->last_waiting = waiting;
    mark_busy(messenger, peer);
}

Ticket messenger_submit(Messenger *messenger, const Operation *operation)
{
    Peer *peer = messenger->failure ? NULL : peer_of(messenger, operation->rank);
    if (!peer)
        return 0;
    Waiting waiting = {.operation = *operation, .ticket = ++peer->submitted, .layout = NO_LAYOUT};
    bool is_question = operation->kind == OPERATION_READ && !operation->nbytes &&
                       operation->slot == NO_SLOT && !operation->done;
    if (operation->kind != OPERATION_CONTROL && !is_question) {
        peer->latest_data = waiting.ticket;
        if (!peer->is_dirty) {
            peer->is_dirty = true;
            peer->next_dirty = messenger->dirty;
            messenger->dirty = peer;
        }
    }
    if (peer->waiting || !issue(messenger, peer, &waiting))
        keep_waiting(messenger, peer, &waiting);
    return messenger->failure ? 0 : waiting.ticket;
}

Ticket messenger_latest(const Messenger *messenger, int64_t rank)
{
    return !messenger->failure && messenger->peers[rank] ? messenger->peers[rank]->submitted : 0;
}

bool messenger_has_reached(const Messenger *messenger, int64_t rank, Ticket ticket, Stage stage)
{
    if (messenger->failure)
        return false;
    const Peer *peer = messenger->peers[rank];
    if (peer && peer->waiting && peer->waiting->ticket <= ticket)
        return false;
    if (!peer || stage == STAGE_ISSUED)
        return true;
    for (const LinkBuffer *send = peer->sends.first; send; send = send->next)
        if (send->ticket && send->ticket <= ticket && (send->is_source || stage > STAGE_FREED))
            return false;
    return stage < STAGE_ENDED || !peer->answers.first || peer->answers.first->ticket > ticket;
}

void messenger_forget_counter(Messenger *messenger, const Counter *done)
{
    for (Peer *peer = messenger->busy; peer; peer = peer->next_busy) {
        for (Waiting *waiting = peer->waiting; waiting; waiting = waiting->next)
            if (waiting->operation.done == done)
                waiting->operation.done = NULL;
        LinkBuffer *queues[] = {peer->sends.first, peer->answers.first};
        for (int i = 0; i < 2; i++)
            for (LinkBuffer *buffer = queues[i]; buffer; buffer = buffer->next)
                if (buffer->done == done)
                    buffer->done = NULL;
    }
}

/* What is under way */

void take_reply(Messenger *messenger, Peer *peer, const Header *header)
{
    LinkBuffer *answer = peer->answers.first;
    while (answer && answer->is_placed)
        answer = answer->next;
    if (!answer) {
        messenger_fail(messenger, "a reply came that nothing had asked for");
        return;
    }
    unpack_bytes(answer->place, body_of(header), header->nbytes, 0);
    answer->is_placed = true;
}

bool advance_origin(Messenger *messenger, Peer *peer)
{
    bool moved = false;
    while (peer->sends.first && request_has_ended(messenger, &peer->sends.first->request)) {
        retire_first(messenger, peer, &peer->sends);
        moved = true;
    }
    for (LinkBuffer *answer; (answer = peer->answers.first) && answer->is_placed &&
                             request_has_ended(messenger, &answer->request);) {
        unpack_bytes(answer->place, answer->data, answer->nbytes, 0);
        retire_first(messenger, peer, &peer->answers);
        moved = true;
    }
    uint32_t sent = peer->sent;
    for (Waiting *waiting; (waiting = peer->waiting) && issue(messenger, peer, waiting);) {
        peer->waiting = waiting->next;
        free(waiting);
    }
    return moved || peer->sent != sent;
}
