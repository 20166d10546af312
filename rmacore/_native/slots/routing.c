/* Who gets which blocks. */
#include "slots.h"

int64_t slots_count(const int64_t *ranks, int64_t length, int64_t *counts, int64_t size)
{
    for (int64_t i = 0; i < length; i++) {
        int64_t rank = ranks[i];
        if (rank < -1 || rank >= size)
            return i;
        if (rank >= 0)
            counts[rank]++;
    }
    return SLOTS_NONE;
}

int64_t slots_group(const int64_t *ranks, const int64_t *indices, int64_t length, int64_t *next,
                    int64_t size, slot_list slots, slot_t *finals)
{
    for (int64_t i = 0; i < length; i++) {
        int64_t rank = ranks[i];
        if (rank == -1)
            continue;
        /* The caller's array may have been changed, by another thread, since it was counted. */
        if (rank < 0 || rank >= size || next[rank] >= slots.length)
            return SLOTS_INCONSISTENT;
        int64_t place = next[rank]++;
        slots.at[place] = (slot_t)i;
        if (indices)
            finals[place] = (uint64_t)indices[i] <= INT32_MAX ? (slot_t)indices[i] : -1;
    }
    return SLOTS_NONE;
}

int64_t slots_claim(slot_list origin, slot_list finals, const slot_t *sources)
{
    for (int64_t i = 0; i < finals.length; i++) {
        fetch_ahead(origin.at, sizeof(slot_t), finals, i);
        slot_t final = finals.at[i];
        if (final < 0 || final >= origin.length || origin.at[final] != SLOT_UNWANTED)
            return i;
        origin.at[final] = sources ? sources[i] : SLOT_AWAITED;
    }
    return SLOTS_NONE;
}
