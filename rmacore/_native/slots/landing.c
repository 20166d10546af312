/* A dry run of one rank's rounds, which finds a free slot for each block that arrives. */
#include <stdlib.h>

#include "slots.h"

/* The bits of a slot's state. A byte a slot stays in cache where `origin` would not. */
enum { OCCUPIED = 1, WANTED = 2 };

/* Slots in the order in which they became free. Some may have been taken since. */
typedef struct {
    slot_t *at;
    int64_t head, tail;
} queue;

typedef struct {
    uint8_t *state;
    queue unwanted, wanted;
} free_slots;

static void release(free_slots *pool, slot_t slot)
{
    pool->state[slot] &= WANTED;
    queue *into = pool->state[slot] & WANTED ? &pool->wanted : &pool->unwanted;
    into->at[into->tail++] = slot;
}

static bool take(free_slots *pool, slot_t slot)
{
    bool was_free = !(pool->state[slot] & OCCUPIED);
    pool->state[slot] |= OCCUPIED;
    return was_free;
}

/* Prefers a slot in which no block ends, so that later ones may find theirs free. -1 if none. */
static slot_t take_any(free_slots *pool)
{
    queue *queues[] = {&pool->unwanted, &pool->wanted};
    for (int i = 0; i < 2; i++) {
        queue *from = queues[i];
        while (from->head < from->tail) {
            slot_t slot = from->at[from->head++];
            if (take(pool, slot))
                return slot;
        }
    }
    return -1;
}

static void fill(free_slots *pool, slot_list origin, slot_list live)
{
    uint8_t *state = pool->state;
    for (int64_t slot = 0; slot < origin.length; slot++)
        state[slot] = origin.at[slot] == SLOT_UNWANTED ? 0 : WANTED;
    for (int64_t i = 0; i < live.length; i++)
        state[live.at[i]] |= OCCUPIED;
    for (int64_t slot = 0; slot < origin.length; slot++)
        if (!(state[slot] & OCCUPIED))
            release(pool, (slot_t)slot);
}

static void leave(free_slots *pool, const slot_t *slots, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        release(pool, slots[i]);
}

static bool land(free_slots *pool, slot_list finals, slot_t *landing)
{
    /* Those whose final slot is free go first, or another of the round might take it. */
    for (int64_t i = 0; i < finals.length; i++) {
        fetch_ahead(pool->state, 1, finals, i);
        landing[i] = take(pool, finals.at[i]) ? finals.at[i] : -1;
    }
    for (int64_t i = 0; i < finals.length; i++)
        if (landing[i] < 0 && (landing[i] = take_any(pool)) < 0)
            return false;
    return true;
}

static bool dry_run(free_slots *pool, slot_list leaving, slot_list finals,
                    const slot_rounds *rounds, int64_t round_count, bool leave_first,
                    slot_t *landing)
{
    int64_t left = 0, landed = 0;
    for (const slot_rounds *round = rounds; round < rounds + round_count; round++) {
        for (int64_t turn = 0; turn < round->times; turn++) {
            if (left + round->leaving > leaving.length || landed + round->landing > finals.length)
                return false;
            if (leave_first)
                leave(pool, leaving.at + left, round->leaving);
            if (!land(pool, (slot_list){finals.at + landed, round->landing}, landing + landed))
                return false;
            if (!leave_first)
                leave(pool, leaving.at + left, round->leaving);
            left += round->leaving;
            landed += round->landing;
        }
    }
    return landed == finals.length;
}

int64_t slots_land(slot_list origin, slot_list live, slot_list leaving, slot_list finals,
                   const slot_rounds *rounds, int64_t round_count, bool leave_first,
                   slot_t *landing)
{
    /* A slot is released once at most: at the start, or when its block leaves. */
    size_t most = (size_t)(origin.length - live.length + leaving.length) + 1;
    free_slots pool = {
        .state = malloc((size_t)origin.length + 1),
        .unwanted = {.at = malloc(most * sizeof(slot_t))},
        .wanted = {.at = malloc(most * sizeof(slot_t))},
    };
    int64_t outcome = SLOTS_NO_MEMORY;
    if (pool.state && pool.unwanted.at && pool.wanted.at) {
        fill(&pool, origin, live);
        bool fits = dry_run(&pool, leaving, finals, rounds, round_count, leave_first, landing);
        outcome = fits ? SLOTS_NONE : SLOTS_INCONSISTENT;
    }
    for (int64_t i = 0; outcome == SLOTS_NONE && i < finals.length; i++) {
        fetch_ahead(origin.at, sizeof(slot_t), finals, i);
        origin.at[finals.at[i]] = landing[i];
    }
    free(pool.state);
    free(pool.unwanted.at);
    free(pool.wanted.at);
    return outcome;
}
