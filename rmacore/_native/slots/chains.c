/* Orders a rank's local moves into paths and cycles. */
#include <stdlib.h>
#include <string.h>

#include "slots.h"

/* Following a chain is one cache miss after another. So LANES scouts first go ahead side by side,
 * each from a multiple of SPACING to the next one that it meets, and their stretches are joined. */
enum { LANES = 32, SPACING = 256 };

typedef struct {
    const slot_t *at;
    slot_t length, next;
} stretch;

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

/* Records stretches in `log`, which has room for origin.length, until a scout finds no new start.
 * It consumes their entries in `origin`, except the first of each. */
static void scout(slot_list origin, stretch *stretches, slot_t *log)
{
    stretch idle = {.next = SLOT_UNWANTED}, *lanes[LANES];
    for (int lane = 0; lane < LANES; lane++)
        lanes[lane] = &idle;
    int64_t start = 0, turns = origin.length / LANES;
    for (int64_t turn = 0; turn < turns; turn++) {
        for (int lane = 0; lane < LANES; lane++) {
            slot_t *entry = log + lane * turns + turn;
            slot_t slot = lanes[lane]->next;
            bool starts_anew = slot < 0 || slot % SPACING == 0;
            if (starts_anew) {
                while (start < origin.length && !moves(origin, start))
                    start += SPACING;
                if (start >= origin.length)
                    return;
                slot = (slot_t)start;
                lanes[lane] = &stretches[start / SPACING];
                lanes[lane]->at = entry;
                start += SPACING;
            }
            slot_t next = origin.at[slot];
            if (!starts_anew)
                origin.at[slot] = SLOT_UNWANTED;
            *entry = slot;
            lanes[lane]->length++;
            lanes[lane]->next = next;
            __builtin_prefetch(&origin.at[next < 0 ? 0 : next], 1);
        }
    }
}

/* Appends the slots from `first` to the end of its path, or to the last one of its cycle. */
static void follow(slot_list origin, const stretch *stretches, slot_t first, slot_list *chain)
{
    slot_t slot = first;
    do {
        const stretch *ahead = &stretches[slot / SPACING];
        slot_t next = origin.at[slot];
        if (slot % SPACING == 0 && ahead->length) {
            memcpy(chain->at + chain->length, ahead->at, (size_t)ahead->length * sizeof(slot_t));
            chain->length += ahead->length;
            next = ahead->next;
        } else {
            chain->at[chain->length++] = slot;
        }
        origin.at[slot] = SLOT_UNWANTED;
        slot = next;
    } while (slot >= 0 && slot != first);
}

/* False if a source is out of range or named twice. */
static bool mark_sources(slot_list origin, bool *is_source)
{
    for (int64_t slot = 0; slot < origin.length; slot++) {
        fetch_ahead(is_source, sizeof(bool), origin, slot);
        slot_t source = origin.at[slot];
        if (source < 0)
            continue;
        if (source >= origin.length || is_source[source])
            return false;
        is_source[source] = true;
    }
    return true;
}

static void list_chains(slot_list origin, const bool *is_source, const stretch *stretches,
                        slot_list *chain, slot_list *ends)
{
    chain->length = ends->length = 0;
    for (int64_t slot = 0; slot < origin.length; slot++)
        if (!is_source[slot] && moves(origin, slot))
            follow(origin, stretches, (slot_t)slot, chain);
    if (chain->length)
        ends->at[ends->length++] = chain->at[chain->length - 1];
    for (int64_t slot = 0; slot < origin.length; slot++) {
        if (moves(origin, slot)) {
            follow(origin, stretches, (slot_t)slot, chain);
            ends->at[ends->length++] = chain->at[chain->length - 1];
        }
    }
}

int64_t slots_chain(slot_list origin, slot_list *chain, slot_list *ends)
{
    size_t length = (size_t)origin.length + 1;
    bool *is_source = calloc(length, sizeof(bool));
    stretch *stretches = calloc(length / SPACING + 1, sizeof(stretch));
    slot_t *log = malloc(length * sizeof(slot_t));
    int64_t outcome = SLOTS_NO_MEMORY;
    if (is_source && stretches && log)
        outcome = mark_sources(origin, is_source) ? SLOTS_NONE : SLOTS_INCONSISTENT;
    if (outcome == SLOTS_NONE) {
        scout(origin, stretches, log);
        list_chains(origin, is_source, stretches, chain, ends);
    }
    free(is_source);
    free(stretches);
    free(log);
    return outcome;
}
