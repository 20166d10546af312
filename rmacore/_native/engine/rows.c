#include "rows.h"

#include <stdlib.h>
#include <string.h>

#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

/* The copy kernels take offsets in bytes, which are worked out for this many rows at a time. */
#define BATCH 512
/* The rows whose leaving is noted in the bits of one word. */
#define BLOCK 64
/* Up to this many bins, a pass for each is quicker than counting, where each row would wait for
 * the count that the last one stored. */
#define FEW_BINS 4

/* Copying */

/* Some rows of one column. A packed buffer is a column too. */
typedef struct {
    Column column;
    const int64_t *listed;
    int64_t first;
} Part;

static Part part_of(Rows rows, int64_t column)
{
    return (Part){rows.columns[column], rows.listed, rows.first};
}

static char *part_row(Part part, int64_t i)
{
    i += part.first;
    return part.column.address + part.column.step * (part.listed ? part.listed[i] : i);
}

static Row batch_of(Part part, int64_t from, int64_t count, int64_t *offsets)
{
    if (!part.listed)
        return (Row){part_row(part, from), part.column.step, NULL};
    const int64_t *listed = part.listed + part.first + from, step = part.column.step;
    /* Vectors can shift 64-bit numbers, and cannot multiply them. */
    if (step > 0 && !(step & (step - 1)))
        for (int64_t i = 0; i < count; i++)
            offsets[i] = listed[i] << __builtin_ctzll((uint64_t)step);
    else
        for (int64_t i = 0; i < count; i++)
            offsets[i] = listed[i] * step;
    return (Row){part.column.address, 0, offsets};
}

static bool is_one_run(Part part)
{
    return !part.listed && part.column.step == part.column.row_bytes;
}

static void copy_part(Part target, Part source, int64_t count)
{
    int64_t length = source.column.row_bytes, target_offsets[BATCH], source_offsets[BATCH];
    if (!count || !length)
        return;
    if (is_one_run(target) && is_one_run(source)) {
        copy_run(part_row(target, 0), part_row(source, 0), count * length, false);
        return;
    }
    for (int64_t from = 0; from < count; from += BATCH) {
        int64_t some = min64(BATCH, count - from);
        copy_rows(batch_of(target, from, some, target_offsets),
                  batch_of(source, from, some, source_offsets), some, length, false);
    }
}

void rows_copy(Rows target, Rows source)
{
    for (int64_t column = 0; column < source.column_count; column++)
        copy_part(part_of(target, column), part_of(source, column), source.count);
}

bool rows_next_range(Rows rows, int64_t position, int64_t nbytes, RowRange *range)
{
    range->done += range->nbytes;
    range->start = position + range->done;
    for (range->column = 0; range->done < nbytes; range->column++) {
        int64_t size = rows.count * rows.columns[range->column].row_bytes;
        if (range->start < size) {
            range->nbytes = min64(nbytes - range->done, size - range->start);
            return true;
        }
        range->start -= size;
    }
    return false;
}

/* The range may begin and end inside a row. */
void rows_move_range(Rows rows, RowRange range, char *buffer, bool packing)
{
    Part part = part_of(rows, range.column);
    int64_t length = part.column.row_bytes, skip = range.start % length;
    part.first += range.start / length;
    for (int64_t left = range.nbytes; left;) {
        int64_t count = skip ? 0 : left / length, moved = count * length;
        if (count) {
            Part packed = {{buffer, length, length}, NULL, 0};
            copy_part(packing ? packed : part, packing ? part : packed, count);
        } else {
            char *piece = part_row(part, 0) + skip;
            moved = min64(left, length - skip);
            copy_run(packing ? buffer : piece, packing ? piece : buffer, moved, false);
            count = 1, skip = 0;
        }
        part.first += count, buffer += moved, left -= moved;
    }
}

/* Sorting */

/* -1 if rows may not go to the rank. */
static inline int64_t bin_of(const Bins *bins, int64_t rank)
{
    if (rank < 0)
        return rank == -1 ? bins->count : -1;
    int64_t bin = rank - bins->ranks[0];
    if (bin < 0 || bin >= bins->count || bins->ranks[bin] != rank) {
        bin = 0;
        for (int64_t span = bins->count; span > 1; span -= span / 2)
            bin += bins->ranks[bin + span / 2] <= rank ? span / 2 : 0;
    }
    return bins->ranks[bin] == rank && bins->allowed[bin] ? bin : -1;
}

static bool make_room(Listing *listing, int64_t needed)
{
    if (needed <= listing->capacity)
        return true;
    int64_t capacity = needed + listing->capacity + BATCH;
    Entry *entries = realloc(listing->entries, (size_t)capacity * sizeof(Entry));
    if (entries)
        listing->entries = entries, listing->capacity = capacity;
    return entries;
}

INLINE int64_t rank_at(const void *ranks, int64_t row, bool narrow)
{
    return narrow ? ((const int32_t *)ranks)[row] : ((const int64_t *)ranks)[row];
}

/* A bit for each row of a block that leaves. */
static uint64_t leavers_of(Destinations given, int64_t from, int64_t own)
{
    uint64_t leavers = 0;
    for (int64_t i = 0; i < min64(BLOCK, given.count - from); i++)
        leavers |= (uint64_t)(rank_at(given.ranks, from + i, given.narrow) != own) << i;
    return leavers;
}

#ifdef __x86_64__
/* Scanning the ranks is most of what a migration of few rows costs. */
__attribute__((target("avx2"))) static uint64_t leavers_by_avx2(Destinations given, int64_t from,
                                                                int64_t own)
{
    uint64_t stayers = 0;
    if (given.narrow) {
        const __m256i *ranks = (const __m256i *)((const int32_t *)given.ranks + from);
        for (int i = 0; i < BLOCK / 8; i++) {
            __m256i same =
                _mm256_cmpeq_epi32(_mm256_loadu_si256(ranks + i), _mm256_set1_epi32((int)own));
            stayers |= (uint64_t)_mm256_movemask_ps(_mm256_castsi256_ps(same)) << 8 * i;
        }
    } else {
        const __m256i *ranks = (const __m256i *)((const int64_t *)given.ranks + from);
        for (int i = 0; i < BLOCK / 4; i++) {
            __m256i same =
                _mm256_cmpeq_epi64(_mm256_loadu_si256(ranks + i), _mm256_set1_epi64x(own));
            stayers |= (uint64_t)_mm256_movemask_pd(_mm256_castsi256_pd(same)) << 4 * i;
        }
    }
    return ~stayers;
}
#endif

static uint64_t find_leavers(Destinations given, int64_t from, int64_t own)
{
#ifdef __x86_64__
    if (given.count - from >= BLOCK && __builtin_cpu_supports("avx2"))
        return leavers_by_avx2(given, from, own);
#endif
    return leavers_of(given, from, own);
}

static bool list_leavers(Listing *listing, Destinations given, int64_t own)
{
    for (int64_t from = 0; from < given.count; from += BLOCK) {
        if (!make_room(listing, listing->count + BLOCK))
            return false;
        for (uint64_t bits = find_leavers(given, from, own); bits; bits &= bits - 1)
            listing->entries[listing->count++].row = from + __builtin_ctzll(bits);
    }
    return true;
}

static bool list_all(Listing *listing, int64_t count)
{
    if (!make_room(listing, count))
        return false;
    for (int64_t row = 0; row < count; row++)
        listing->entries[row].row = row;
    listing->count = count;
    return true;
}

/* Lists every row in one pass, if the bins are consecutive ranks that are all allowed, and no row
 * goes elsewhere or is dropped. */
static bool list_all_plainly(Listing *listing, const Bins *bins, Destinations given)
{
    uint64_t first = (uint64_t)bins->ranks[0], count = (uint64_t)bins->count;
    for (uint64_t bin = 0; bin < count; bin++)
        if ((uint64_t)bins->ranks[bin] != first + bin || !bins->allowed[bin])
            return false;
    if (!make_room(listing, given.count))
        return false;
    Entry *entries = listing->entries;
    for (int64_t row = 0; row < given.count; row++) {
        uint64_t bin = (uint64_t)rank_at(given.ranks, row, given.narrow) - first;
        if (bin >= count)
            return false;
        entries[row] = (Entry){row, (int64_t)bin};
    }
    listing->count = given.count;
    return true;
}

int64_t rows_list(Listing *listing, const Bins *bins, Destinations destinations, bool leaving_only)
{
    if (!leaving_only && list_all_plainly(listing, bins, destinations))
        return ROWS_LISTED;
    int64_t own = bins->ranks[bins->own_bin];
    if (!(leaving_only ? list_leavers(listing, destinations, own)
                       : list_all(listing, destinations.count)))
        return ROWS_NO_MEMORY;
    /* A copy, which the compiler need not read again after each store. */
    const Bins known = *bins;
    for (int64_t i = 0, count = listing->count; i < count; i++) {
        Entry *entry = &listing->entries[i];
        entry->bin = bin_of(&known, rank_at(destinations.ranks, entry->row, destinations.narrow));
        /* A leaver that stays was changed by another thread meanwhile. */
        if (entry->bin < 0 || (leaving_only && entry->bin == known.own_bin))
            return entry->row;
    }
    return ROWS_LISTED;
}

static void sort_bin_by_bin(Listing listing, int64_t bin_count, int64_t *order, int64_t *starts)
{
    int64_t placed = starts[0] = 0;
    for (int64_t bin = 0; bin < bin_count; starts[++bin] = placed) {
        for (int64_t i = 0; i < listing.count && placed < listing.count; i++) {
            order[placed] = listing.entries[i].row;
            placed += listing.entries[i].bin == bin;
        }
    }
}

void rows_sort(const Listing *listing, int64_t bin_count, int64_t *order, int64_t *starts)
{
    if (bin_count <= FEW_BINS) {
        sort_bin_by_bin(*listing, bin_count, order, starts);
        return;
    }
    /* Each bin's start is kept one place on, and so becomes the next one's as the bin fills. */
    int64_t *next = starts + 1, total = 0;
    memset(starts, 0, (size_t)(bin_count + 1) * sizeof *starts);
    for (int64_t i = 0; i < listing->count; i++)
        next[listing->entries[i].bin]++;
    for (int64_t bin = 0; bin < bin_count; bin++) {
        int64_t count = next[bin];
        next[bin] = total;
        total += count;
    }
    for (int64_t i = 0; i < listing->count; i++)
        order[next[listing->entries[i].bin]++] = listing->entries[i].row;
}

/* Holes */

static int64_t count_live_holes(Holes holes)
{
    int64_t count = holes.count;
    while (count && holes.rows[count - 1] >= holes.after)
        count--;
    return count;
}

int64_t holes_count_movers(Holes holes)
{
    if (holes.after >= holes.before)
        return 0;
    return holes.before - holes.after - (holes.count - count_live_holes(holes));
}

void holes_fill(Holes holes, int64_t *movers, int64_t *places)
{
    int64_t next = count_live_holes(holes);
    for (int64_t i = 0; i < next; i++)
        *places++ = holes.rows[i];
    for (int64_t row = holes.before; row < holes.after; row++)
        *places++ = row;
    for (int64_t row = holes.after; row < holes.before; row++) {
        if (next < holes.count && holes.rows[next] == row)
            next++;
        else
            *movers++ = row;
    }
}
