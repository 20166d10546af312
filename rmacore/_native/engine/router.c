#include "router.h"

#include <string.h>

#include "kernels.h"

/* This rank's own rows are copied in pieces, between chunks, so that no neighbour waits long. */
#define KEPT_BYTES (64 << 10)
#define PREFETCHED_BYTES (4 << 10)

static int64_t first_bytes(const Inbox *inbox, int64_t nbytes)
{
    return min64(nbytes, inbox->head_slot_bytes - (int64_t)sizeof(Head));
}

static Message message_to(const Inbox *inbox, int64_t nbytes)
{
    int64_t first = first_bytes(inbox, nbytes), rest = nbytes - first;
    return (Message){nbytes, first, rest ? (rest - 1) / inbox->chunk_bytes + 1 : 0, 0};
}

static bool is_complete(const Message *message) { return message->chunks_done == message->chunks; }

/* Where the head goes or, if `message` is given, its next chunk. */
static int64_t slot_offset(const Router *router, const Inbox *inbox, const Message *message)
{
    return message ? inbox->ring + message->chunks_done % RING_SLOTS * inbox->chunk_bytes
                   : inbox->heads + router->calls % 2 * inbox->head_slot_bytes;
}

static char *swapped_slot(const Pair *pair, bool is_own)
{
    return is_own ? pair->own.staging + pair->own.heads : pair->theirs.staging + pair->theirs.heads;
}

static char *slot_to_read(const Router *router, const Neighbor *neighbor, const Message *message)
{
    const Pair *pair = &neighbor->pair;
    return pair->swaps ? swapped_slot(pair, neighbor->taken % 2 == 0)
                       : pair->own.staging + slot_offset(router, &pair->own, message);
}

static int64_t next_chunk_bytes(const Inbox *inbox, const Message *message)
{
    return min64(inbox->chunk_bytes, message->nbytes - message->bytes_done);
}

static Rows some_of(Rows rows, int64_t first, int64_t count)
{
    rows.first += first, rows.count = count;
    return rows;
}

static Rows rows_of_bin(Rows rows, const int64_t *starts, int64_t bin)
{
    return some_of(rows, starts[bin], starts[bin + 1] - starts[bin]);
}

/* Copying, by this processor or by the GPU */

static bool copy_bytes(Router *router, void *target, const void *source, int64_t nbytes,
                       Direction way)
{
    if (router->hooks.copy)
        return router->hooks.copy(router->hooks.context, target, source, nbytes, way);
    copy_run(target, source, nbytes, false);
    return true;
}

static char *first_row(Rows rows, int64_t column)
{
    return rows.columns[column].address + rows.first * rows.columns[column].step;
}

static bool move_rows(Router *router, Rows rows, char *buffer, int64_t position, int64_t nbytes,
                      bool packing)
{
    for (RowRange range = {0}; rows_next_range(rows, position, nbytes, &range);) {
        char *packed = buffer + range.done, *adjacent = first_row(rows, range.column) + range.start;
        if (!router->hooks.copy)
            rows_move_range(rows, range, packed, packing);
        else if (!copy_bytes(router, packing ? packed : adjacent, packing ? adjacent : packed,
                             range.nbytes, FROM_GPU_TO_GPU))
            return false;
    }
    return true;
}

static bool copy_kept(Router *router)
{
    Rows *kept = &router->kept;
    int64_t count = kept->count, end = router->received[router->own_bin + 1];
    Rows target = some_of(router->target, end - count, count);
    if (router->hooks.copy) {
        for (int64_t i = 0; i < kept->column_count; i++)
            if (!copy_bytes(router, first_row(target, i), first_row(*kept, i),
                            count * kept->columns[i].row_bytes, FROM_GPU_TO_GPU))
                return false;
    } else {
        count = min64(count, KEPT_BYTES / (router->head.row_bytes + 1) + 1);
        rows_copy(target, some_of(*kept, 0, count));
    }
    *kept = some_of(*kept, count, kept->count - count);
    return true;
}

/* Sending */

static void tell(const Inbox *theirs, Counter *counter, uint64_t amount)
{
    atomic_fetch_add(counter, amount);
    if (theirs->events)
        atomic_fetch_add(theirs->events, 1);
    doorbell_ring(theirs->bell);
}

/* Fills one slot of a neighbour: with a head, if given, and with a range of the packed rows. */
static bool post(Router *router, int64_t bin, const Head *head, int64_t position, int64_t nbytes)
{
    Neighbor *neighbor = &router->neighbors[bin];
    const Inbox *theirs = &neighbor->pair.theirs;
    int64_t offset = slot_offset(router, theirs, head ? NULL : &neighbor->out);
    char *slot = neighbor->pair.swaps ? swapped_slot(&neighbor->pair, neighbor->posted++ % 2)
                 : theirs->staging    ? theirs->staging + offset
                                      : router->outbox;
    int64_t head_bytes = head ? sizeof *head : 0;
    Rows rows = rows_of_bin(router->source, router->sent, bin);
    if (theirs->staging)
        counter_prefetch(theirs->arrivals);
    if ((head && !copy_bytes(router, slot, head, head_bytes, FROM_HOST_TO_GPU)) ||
        !move_rows(router, rows, slot + head_bytes, position, nbytes, true))
        return false;
    if (!theirs->staging)
        return router->hooks.put(router->hooks.context, bin, offset, head_bytes + nbytes);
    tell(theirs, theirs->arrivals, 1);
    return true;
}

static bool post_heads(Router *router)
{
    /* Each rank starts with the next one, so that all do not write to the same at once. */
    for (int64_t i = 1; i < router->count; i++) {
        int64_t bin = (router->own_bin + i) % router->count;
        Neighbor *neighbor = &router->neighbors[bin];
        Head head = router->head;
        head.rows = router->sent[bin + 1] - router->sent[bin];
        if (!post(router, bin, &head, 0, neighbor->out.bytes_done))
            return false;
    }
    return router->posted = true;
}

/* Receiving */

static bool matches(const Head *own, const Neighbor *neighbor)
{
    const Head *theirs = &neighbor->head;
    bool rows_may_come = own->call == CALL_REPLY ? neighbor->pair.sends : neighbor->pair.receives;
    return theirs->call == own->call && theirs->delivery == own->delivery &&
           (!rows_may_come ||
            (theirs->label.hash == own->label.hash && theirs->row_bytes == own->row_bytes));
}

static bool take_head(Router *router, Neighbor *neighbor)
{
    Head *head = &neighbor->head;
    Message *in = &neighbor->in, *out = &neighbor->out;
    char *slot = slot_to_read(router, neighbor, NULL);
    if (!copy_bytes(router, head, slot, sizeof *head, FROM_GPU_TO_HOST))
        return false;
    *in = message_to(&neighbor->pair.own, head->rows * head->row_bytes);
    if (neighbor->pair.swaps)
        in->chunks = out->chunks = in->chunks > out->chunks ? in->chunks : out->chunks;
    neighbor->first = slot + sizeof *head;
    /* These come from the sender's core while the results are made. */
    for (int64_t done = 0; done < min64(in->bytes_done, PREFETCHED_BYTES); done += LINE)
        __builtin_prefetch(neighbor->first + done);
    neighbor->has_head = true, neighbor->taken++;
    return true;
}

/* Keeps the ring's free slots granted, from when it is free until the message needs no more. */
static bool grant(Router *router, int64_t bin)
{
    Neighbor *neighbor = &router->neighbors[bin];
    const Message *in = &neighbor->in;
    int64_t *borrower = &router->borrowers[neighbor->pair.ring_number];
    int64_t credits = min64(in->chunks, in->chunks_done + RING_SLOTS) - neighbor->granted;
    if (!credits || neighbor->pair.swaps || (*borrower >= 0 && *borrower != bin))
        return true;
    *borrower = bin, neighbor->granted += credits;
    if (!neighbor->pair.theirs.staging)
        return router->hooks.grant(router->hooks.context, bin, credits);
    tell(&neighbor->pair.theirs, neighbor->pair.theirs.credits, (uint64_t)credits);
    return true;
}

static bool unpack(Router *router, int64_t bin, char *buffer, int64_t nbytes)
{
    int64_t position = router->neighbors[bin].unpacked;
    router->neighbors[bin].unpacked += nbytes;
    Rows rows = rows_of_bin(router->target, router->received, bin);
    return move_rows(router, rows, buffer, position, nbytes, false);
}

/* Unpacks what came before the rows had a place: in the head's slot, and then in the spool. */
static bool unpack_backlog(Router *router, int64_t bin)
{
    Neighbor *neighbor = &router->neighbors[bin];
    const Inbox *own = &neighbor->pair.own;
    int64_t first = first_bytes(own, neighbor->in.nbytes), done = neighbor->unpacked;
    if (!done)
        return unpack(router, bin, neighbor->first, first);
    return unpack(router, bin, neighbor->spool + done,
                  min64(neighbor->in.bytes_done - done, RING_SLOTS * own->chunk_bytes));
}

static bool spool(Router *router, Neighbor *neighbor, int64_t position, char *slot, int64_t nbytes)
{
    if (!nbytes)
        return true;
    if (!neighbor->spool)
        neighbor->spool = router->hooks.spool(router->hooks.context, neighbor->in.nbytes);
    return neighbor->spool &&
           copy_bytes(router, neighbor->spool + position, slot, nbytes, FROM_GPU_TO_GPU);
}

/* A swapped slot that came with a head is needed for the first chunk, placed or not. */
static bool empty_head_slot(Router *router, int64_t bin)
{
    Neighbor *neighbor = &router->neighbors[bin];
    int64_t nbytes = first_bytes(&neighbor->pair.own, neighbor->in.nbytes);
    if (neighbor->unpacked || !nbytes)
        return true;
    if (router->placed)
        return unpack_backlog(router, bin);
    bool spooled = spool(router, neighbor, 0, neighbor->first, nbytes);
    neighbor->first = neighbor->spool;
    return spooled;
}

static bool take_chunk(Router *router, int64_t bin)
{
    Neighbor *neighbor = &router->neighbors[bin];
    Message *in = &neighbor->in;
    char *chunk = slot_to_read(router, neighbor, in);
    int64_t nbytes = next_chunk_bytes(&neighbor->pair.own, in);
    if (!(router->placed ? unpack(router, bin, chunk, nbytes)
                         : spool(router, neighbor, in->bytes_done, chunk, nbytes)))
        return false;
    in->bytes_done += nbytes, in->chunks_done++, neighbor->taken++;
    if (is_complete(in) && !neighbor->pair.swaps)
        router->borrowers[neighbor->pair.ring_number] = -1;
    return true;
}

/* A call */

void router_start(Router *router, Head head, Rows source, const int64_t *sent)
{
    router->calls++;
    router->head = head, router->source = source, router->sent = sent;
    router->posted = router->placed = false;
    for (int64_t ring = 0; ring < MOST_RINGS; ring++)
        router->borrowers[ring] = -1;
    for (int64_t bin = 0; bin < router->count; bin++) {
        Neighbor *neighbor = &router->neighbors[bin];
        neighbor->has_head = bin == router->own_bin;
        neighbor->in = neighbor->out = (Message){0};
        neighbor->granted = neighbor->unpacked = 0, neighbor->spool = NULL;
        if (bin != router->own_bin)
            neighbor->out =
                message_to(&neighbor->pair.theirs, (sent[bin + 1] - sent[bin]) * head.row_bytes);
    }
}

int64_t router_count_arrivals(const Router *router)
{
    int64_t count = router->sent[router->own_bin + 1] - router->sent[router->own_bin];
    for (int64_t bin = 0; bin < router->count; bin++)
        count += router->neighbors[bin].head.rows;
    return count;
}

void router_place(Router *router, Rows target, Rows kept, int64_t *received)
{
    router->target = target, router->kept = kept, router->received = received;
    router->placed = true;
    received[0] = 0;
    for (int64_t bin = 0; bin < router->count; bin++)
        received[bin + 1] =
            received[bin] +
            (bin == router->own_bin ? kept.count : router->neighbors[bin].head.rows);
}

static bool needs_more(const Neighbor *neighbor, uint64_t arrivals, uint64_t credits)
{
    const Message *in = &neighbor->in, *out = &neighbor->out;
    uint64_t missing = neighbor->has_head ? (uint64_t)(in->chunks - in->chunks_done) : 1;
    return arrivals % ROUTER_GONE < neighbor->taken + missing ||
           (!neighbor->pair.swaps &&
            credits < neighbor->spent + (uint64_t)(out->chunks - out->chunks_done));
}

static bool has_arrival(const Neighbor *neighbor)
{
    return neighbor->seen_arrivals % ROUTER_GONE > neighbor->taken;
}

/* Reads the counters and the new heads. A mismatch explains more than a loss, so it comes first. */
static RouterStatus look(Router *router)
{
    RouterStatus status = ROUTER_IDLE;
    for (int64_t bin = 0; bin < router->count; bin++) {
        Neighbor *neighbor = &router->neighbors[bin];
        if (bin == router->own_bin)
            continue;
        /* In this order: a rank that is seen to have gone gave its last credit before. */
        neighbor->seen_arrivals = atomic_load(neighbor->pair.own.arrivals);
        neighbor->seen_credits = atomic_load(neighbor->pair.own.credits);
        if (!neighbor->has_head && has_arrival(neighbor)) {
            if (!take_head(router, neighbor))
                return ROUTER_FAILED;
            if (!matches(&router->head, neighbor))
                return router->culprit = bin, ROUTER_MISMATCH;
        }
        if (neighbor->seen_arrivals >= ROUTER_GONE &&
            needs_more(neighbor, neighbor->seen_arrivals, neighbor->seen_credits))
            router->culprit = bin, status = ROUTER_LOST;
    }
    return status;
}

static bool is_done(const Router *router)
{
    /* Arrivals may overwrite the rows that migrate, so those leave first. */
    bool sends_first = router->placed || router->head.call == CALL_MIGRATE;
    for (int64_t bin = 0; bin < router->count; bin++) {
        const Neighbor *neighbor = &router->neighbors[bin];
        if (!neighbor->has_head || (sends_first && !is_complete(&neighbor->out)) ||
            (router->placed &&
             (!is_complete(&neighbor->in) || neighbor->unpacked < neighbor->in.nbytes)))
            return false;
    }
    return !router->placed || !router->kept.count;
}

static bool send_chunk(Router *router, int64_t bin)
{
    Neighbor *neighbor = &router->neighbors[bin];
    Message *out = &neighbor->out;
    int64_t nbytes = next_chunk_bytes(&neighbor->pair.theirs, out);
    if ((neighbor->pair.swaps && !out->chunks_done && !empty_head_slot(router, bin)) ||
        !post(router, bin, NULL, out->bytes_done, nbytes))
        return false;
    out->bytes_done += nbytes, out->chunks_done++, neighbor->spent++;
    return true;
}

static bool may_send_chunk(const Neighbor *neighbor)
{
    if (is_complete(&neighbor->out))
        return false;
    return neighbor->pair.swaps
               ? neighbor->has_head && neighbor->out.chunks_done == neighbor->in.chunks_done
               : neighbor->seen_credits > neighbor->spent;
}

/* One chunk each way, at most. */
static RouterStatus serve_neighbor(Router *router, int64_t bin)
{
    Neighbor *neighbor = &router->neighbors[bin];
    bool sends = may_send_chunk(neighbor);
    if (!grant(router, bin) || (sends && !send_chunk(router, bin)))
        return ROUTER_FAILED;
    if (router->placed && neighbor->unpacked < neighbor->in.bytes_done)
        return unpack_backlog(router, bin) ? ROUTER_WORKING : ROUTER_FAILED;
    if (!is_complete(&neighbor->in) && has_arrival(neighbor))
        return take_chunk(router, bin) && grant(router, bin) ? ROUTER_WORKING : ROUTER_FAILED;
    return sends ? ROUTER_WORKING : ROUTER_IDLE;
}

RouterStatus router_turn(Router *router)
{
    if (!router->posted && !post_heads(router))
        return ROUTER_FAILED;
    RouterStatus status = look(router);
    if (status != ROUTER_IDLE)
        return status;
    if (is_done(router))
        return ROUTER_DONE;
    for (int64_t bin = 0; bin < router->count; bin++) {
        RouterStatus served = bin == router->own_bin ? ROUTER_IDLE : serve_neighbor(router, bin);
        if (served == ROUTER_FAILED)
            return served;
        if (served == ROUTER_WORKING)
            status = served;
    }
    if (status == ROUTER_IDLE && router->placed && router->kept.count)
        return copy_kept(router) ? ROUTER_WORKING : ROUTER_FAILED;
    return status;
}

bool router_has_news(const Router *router)
{
    for (int64_t bin = 0; bin < router->count; bin++) {
        const Neighbor *neighbor = &router->neighbors[bin];
        if (bin != router->own_bin &&
            (atomic_load(neighbor->pair.own.arrivals) != neighbor->seen_arrivals ||
             atomic_load(neighbor->pair.own.credits) != neighbor->seen_credits))
            return true;
    }
    return false;
}

bool router_awaits(const Router *router, int64_t bin)
{
    const Neighbor *neighbor = &router->neighbors[bin];
    return bin != router->own_bin && needs_more(neighbor, atomic_load(neighbor->pair.own.arrivals),
                                                atomic_load(neighbor->pair.own.credits));
}
