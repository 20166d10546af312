/* The per-block work of planning an in-place redistribution. Nothing here touches the blocks.
 *
 * A rank's `origin` table says, for each slot, where the block that must end in it lies now.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Half the width of an offset: planning is bound by cache misses on tables of these. */
typedef int32_t slot_t;

enum {
    SLOT_UNWANTED = -1, /* in `origin`: no block ends here */
    SLOT_AWAITED = -2,  /* in `origin`: the block is still on another rank */
};

/* What the functions return in place of a count or a position. */
enum { SLOTS_NONE = -1, SLOTS_NO_MEMORY = -2, SLOTS_INCONSISTENT = -3 };

typedef struct {
    slot_t *at;
    int64_t length;
} slot_list;

/* For a loop that visits a table at each slot of `list`: fetches the entry of a later turn. The
 * slot is not checked yet, so the address is computed as an integer. */
static inline void fetch_ahead(const void *table, uintptr_t width, slot_list list, int64_t turn)
{
    enum { AHEAD = 32 };
    if (turn + AHEAD < list.length) {
        uintptr_t offset = (uintptr_t)list.at[turn + AHEAD] * width;
        __builtin_prefetch((const void *)((uintptr_t)table + offset), 1);
    }
}

/* `times` rounds, in each of which so many blocks leave their slots and so many are given one. */
typedef struct {
    int64_t times, leaving, landing;
} slot_rounds;

/* Adds to `counts` the blocks for each of `size` ranks. Returns SLOTS_NONE, or the first position
 * whose rank is neither one of those nor -1. */
int64_t slots_count(const int64_t *ranks, int64_t length, int64_t *counts, int64_t size);

/* Sorts the positions by rank, stably, into `slots`, and their `indices` (if any) into `finals`.
 * `next` holds where each rank's group starts. An index that no slot can have becomes -1. */
int64_t slots_group(const int64_t *ranks, const int64_t *indices, int64_t length, int64_t *next,
                    int64_t size, slot_list slots, slot_t *finals);

/* Enters `sources`, or SLOT_AWAITED without them, at `finals` in `origin`. Returns SLOTS_NONE, or
 * the first position whose final slot is out of range or taken. */
int64_t slots_claim(slot_list origin, slot_list finals, const slot_t *sources);

/* Chooses a free slot for each arriving block, and enters it in `landing` and in `origin`.
 * `leaving` and `finals` are in the order of time. Within a round, a slot that is left can be
 * landed in only if `leave_first`. */
int64_t slots_land(slot_list origin, slot_list live, slot_list leaving, slot_list finals,
                   const slot_rounds *rounds, int64_t round_count, bool leave_first,
                   slot_t *landing);

/* Lists the moves of `origin`, if they keep the blocks' order, and returns their number. Otherwise
 * it returns SLOTS_NONE. Both lists have room for origin.length. */
int64_t slots_in_order(slot_list origin, slot_t *sources, slot_t *targets);

/* Lists, in `chain`, the slots that the moves of `origin` involve, each followed by the one whose
 * block it takes: first the paths, then the cycles. `ends` gets the last slot of the paths and of
 * each cycle. Both have room for origin.length, and get their lengths. It consumes `origin`. */
int64_t slots_chain(slot_list origin, slot_list *chain, slot_list *ends);
