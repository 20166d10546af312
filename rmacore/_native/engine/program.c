#include "program.h"

#include "cluster/polling.h"
#include "reading.h"

/* A long copy stops this often, for the other lanes, for timeouts and for Ctrl-C. */
#define TURN_BYTES (4 << 20)

_Atomic uint64_t program_advances;

typedef enum { BLOCKED, PARTLY_DONE, DONE } Outcome;

static bool try_lock(Program *program)
{
    return !atomic_flag_test_and_set_explicit(&program->busy, memory_order_acquire);
}

void program_lock(Program *program)
{
    while (!try_lock(program))
        os_yield();
}

void program_unlock(Program *program)
{
    atomic_flag_clear_explicit(&program->busy, memory_order_release);
}

void program_begin(Program *program)
{
    program_lock(program);
    for (int64_t i = 0; i < program->lane_count; i++)
        program->lanes[i].next = program->lanes[i].first;
    program->runs++;
    atomic_store_explicit(&program->moved, 0, memory_order_relaxed);
    atomic_store_explicit(&program->lanes_left, program->lane_count, memory_order_relaxed);
    program_unlock(program);
}

static int64_t bytes_after(Place place) { return form_bytes(place.code) - place.start; }

/* A copy ends early where one of its buffers does, so one program serves arrays of many lengths. */
static int64_t bytes_to_copy(const Transfer *transfer)
{
    if (!transfer->nbytes)
        return 0;
    int64_t room = min64(bytes_after(transfer->source), bytes_after(transfer->target));
    return room < 0 ? 0 : min64(room, transfer->nbytes);
}

static Transfer transfer_now(const Program *program, const Lane *lane, const Step *step)
{
    Transfer transfer = step->transfer;
    if (step->kind != STEP_ALTERNATE && step->kind != STEP_SEND_ALTERNATE) {
        transfer.source.start += lane->repeats * step->source_advance;
        transfer.target.start += lane->repeats * step->target_advance;
    } else if (program->runs % 2 == 0) {
        transfer.source.base += step->source_advance;
        transfer.target.base += step->target_advance;
    }
    return transfer;
}

static Outcome copy(Program *program, Lane *lane, const Step *step, int64_t *moved)
{
    Transfer transfer = transfer_now(program, lane, step);
    int64_t total = bytes_to_copy(&transfer), nbytes = min64(total - lane->copied, TURN_BYTES);
    if (step->counter)
        counter_prefetch(step->counter);
    if (step->kind != STEP_READ) {
        transfer_part(&transfer, lane->copied, nbytes);
    } else if (program->failed ||
               !transfer_part_from(step->reach, &transfer, lane->copied, nbytes)) {
        /* It is not tried again: the peer may by then have something else at that address. */
        if (!program->failed)
            program->failed = step;
        return BLOCKED;
    }
    *moved += nbytes;
    lane->copied += nbytes;
    if (lane->copied < total)
        return PARTLY_DONE;
    lane->copied = 0;
    if (step->counter)
        counter_add(step->counter, 1, step->bell);
    return DONE;
}

static Ticket submit(const Program *program, const Lane *lane, const Step *step, int64_t *moved)
{
    Transfer transfer = transfer_now(program, lane, step);
    Operation put = {
        .kind = OPERATION_WRITE,
        .rank = step->reach,
        .nbytes = bytes_to_copy(&transfer),
        .here = transfer.source,
        .key = (int32_t)step->period,
        .there = transfer.target,
        .there_words = step->target_words,
        .detail = (int32_t)transfer.reduction,
        .slot = (int32_t)step->slot,
        .amount = 1,
        .piece_bytes = program->piece_bytes,
    };
    *moved += put.nbytes;
    return messenger_submit(program->messenger, &put);
}

static Outcome send(const Program *program, Lane *lane, const Step *step, int64_t *moved)
{
    if (!links_try_lock())
        return BLOCKED;
    Messenger *messenger = program->messenger;
    bool drains = step->kind == STEP_DRAIN, is_new = !lane->ticket;
    if (is_new)
        lane->ticket =
            drains ? messenger_latest(messenger, step->reach) : submit(program, lane, step, moved);
    Stage stage = drains ? STAGE_SENT : STAGE_FREED;
    bool is_done = messenger_has_reached(messenger, step->reach, lane->ticket, stage);
    links_unlock();
    if (is_done)
        lane->ticket = 0;
    return is_done ? DONE : is_new && lane->ticket ? PARTLY_DONE : BLOCKED;
}

/* Copies one piece of the transfers that follow a shared step, taken as one sequence. */
static int64_t copy_piece(const Step *step, int64_t piece)
{
    int64_t skip = piece * step->reach, left = step->reach;
    for (const Step *row = step + 1; left && row <= step + step->rows; row++) {
        if (skip >= row->transfer.nbytes) {
            skip -= row->transfer.nbytes;
            continue;
        }
        int64_t nbytes = min64(row->transfer.nbytes - skip, left);
        transfer_part(&row->transfer, skip, nbytes);
        left -= nbytes;
        skip = 0;
    }
    return step->reach - left;
}

static Outcome share(Program *program, const Step *step, bool may_claim, int64_t *moved)
{
    Counter *claims = step->counter + CLAIMS_WORD;
    uint64_t pieces = (uint64_t)step->period, end = pieces * program->runs;
    uint64_t claimed = atomic_load(claims);
    do {
        if (claimed >= end)
            return DONE;
        if (!may_claim)
            return BLOCKED;
    } while (!atomic_compare_exchange_weak(claims, &claimed, claimed + 1));

    *moved += copy_piece(step, (int64_t)(claimed + pieces - end));
    counter_add(step->counter, 1, step->bell);
    /* Another thread of this rank may be the one that waits. */
    doorbell_ring(program->bell);
    return claimed + 1 == end ? DONE : PARTLY_DONE;
}

bool lane_is_blocked(const Program *program, const Lane *lane)
{
    const Step *step = lane->next;
    if (step == lane->end || step->kind != STEP_AWAIT)
        return false;
    uint64_t reach = (uint64_t)(step->reach + lane->repeats * step->source_advance);
    return !counter_reached(step->counter, reach + (uint64_t)step->period * (program->runs - 1));
}

static Outcome take_step(Program *program, Lane *lane, bool steal, int64_t *moved)
{
    const Step *step = lane->next;
    switch (step->kind) {
    case STEP_AWAIT:
        return lane_is_blocked(program, lane) ? BLOCKED : DONE;
    case STEP_COPY:
    case STEP_READ:
    case STEP_ALTERNATE:
        return copy(program, lane, step, moved);
    case STEP_SEND:
    case STEP_SEND_ALTERNATE:
    case STEP_DRAIN:
        return send(program, lane, step, moved);
    default:
        return share(program, step, steal || step->kind == STEP_SHARE, moved);
    }
}

static void move_on(Lane *lane)
{
    lane->next += 1 + lane->next->rows;
    if (lane->next == lane->end || lane->next->kind != STEP_REPEAT)
        return;
    if (++lane->repeats < lane->next->reach) {
        lane->next -= lane->next->period;
    } else {
        lane->repeats = 0;
        lane->next++;
    }
}

static bool advance_lane(Program *program, Lane *lane, bool steal)
{
    bool advanced = false;
    int64_t moved = 0;
    while (lane->next != lane->end && moved < TURN_BYTES) {
        Outcome outcome = take_step(program, lane, steal, &moved);
        advanced |= outcome != BLOCKED;
        if (outcome != DONE)
            break;
        move_on(lane);
    }
    if (moved)
        atomic_fetch_add_explicit(&program->moved, moved, memory_order_relaxed);
    if (advanced && lane->next == lane->end && atomic_fetch_sub(&program->lanes_left, 1) == 1)
        doorbell_ring(program->bell);
    return advanced;
}

bool program_advance(Program *program, bool steal)
{
    if (!try_lock(program))
        return false;
    bool advanced = false;
    for (int64_t i = 0; i < program->lane_count; i++)
        advanced |= advance_lane(program, &program->lanes[i], steal);
    if (advanced)
        atomic_fetch_add_explicit(&program_advances, 1, memory_order_relaxed);
    program_unlock(program);
    return advanced;
}
