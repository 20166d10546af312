/* Orders a rank's local moves into paths and cycles. */
#include <stdlib.h>

#include "slots.h"

static bool moves(slot_list origin, int64_t slot)
{
    return origin.at[slot] >= 0 && origin.at[slot] != slot;
}

int64_t slots_in_order(slot_list origin, slot_t *sources, slot_t *targets)
{
    int64_t count = 0;
    for (int64_t slot = 0; slot < origin.length; slot++) {
        if (!moves(origin, slot))
            continue;
        if (count && origin.at[slot] < sources[count - 1])
            return SLOTS_NONE;
        sources[count] = origin.at[slot];
        targets[count++] = (slot_t)slot;
    }
    return count;
}

/* Appends the slots from `first` to the end of its path, or to the last one of its cycle. */
static void follow(slot_list origin, slot_t first, slot_list *chain)
{
    slot_t slot = first;
    do {
        chain->at[chain->length++] = slot;
        slot_t next = origin.at[slot];
        origin.at[slot] = SLOT_UNWANTED;
        slot = next;
    } while (slot >= 0 && slot != first);
}

int64_t slots_chain(slot_list origin, slot_list *chain, slot_list *ends)
{
    bool *is_source = calloc((size_t)origin.length + 1, sizeof(bool));
    if (!is_source)
        return SLOTS_NO_MEMORY;
    for (int64_t slot = 0; slot < origin.length; slot++) {
        slot_t source = origin.at[slot];
        if (source < 0)
            continue;
        if (source >= origin.length || is_source[source]) {
            free(is_source);
            return SLOTS_INCONSISTENT;
        }
        is_source[source] = true;
    }

    chain->length = ends->length = 0;
    for (int64_t slot = 0; slot < origin.length; slot++)
        if (!is_source[slot] && moves(origin, slot))
            follow(origin, (slot_t)slot, chain);
    free(is_source);
    if (chain->length)
        ends->at[ends->length++] = chain->at[chain->length - 1];
    for (int64_t slot = 0; slot < origin.length; slot++) {
        if (moves(origin, slot)) {
            follow(origin, (slot_t)slot, chain);
            ends->at[ends->length++] = chain->at[chain->length - 1];
        }
    }
    return SLOTS_NONE;
}
