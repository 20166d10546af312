/* Rows of arrays that travel together: sorting them by rank, packing them, and filling holes. */
#pragma once

#include "form.h"

/* One array. The bytes of a row are adjacent. */
typedef struct {
    char *address;
    int64_t step, row_bytes;
} Column;

/* Rows `first` to `first + count` of some columns or, with `listed`, the rows at those entries. */
typedef struct {
    const Column *columns;
    int64_t column_count;
    const int64_t *listed;
    int64_t first, count;
} Rows;

/* Packed rows lie column after column. This is one column's share of a range of that sequence. */
typedef struct {
    int64_t column, start, nbytes;
    int64_t done; /* the bytes of the range that come before it */
} RowRange;

/* Steps `range`, which begins as zeros, through `nbytes` from `position`. False at the end. */
bool rows_next_range(Rows rows, int64_t position, int64_t nbytes, RowRange *range);
void rows_move_range(Rows rows, RowRange range, char *buffer, bool packing);
/* The two have as many rows, and no byte in common. */
void rows_copy(Rows target, Rows source);

/* The ranks that rows are sorted among, ascending. Each has a bin, and dropped rows one more. */
typedef struct {
    int64_t count, own_bin;
    const int64_t *ranks;
    const int64_t *allowed; /* whether rows may go to each */
} Bins;

/* A rank for each row, or -1 to drop it. */
typedef struct {
    const void *ranks;
    int64_t count;
    bool narrow; /* 32 bits each, and not 64 */
} Destinations;

typedef struct {
    int64_t row, bin;
} Entry;

/* Rows in ascending order, each with its bin. The caller frees `entries`. */
typedef struct {
    Entry *entries;
    int64_t count, capacity;
} Listing;

#define ROWS_LISTED (-1)
#define ROWS_NO_MEMORY (-2)

/* Lists every row, or only those that leave. Returns one of the above, or the first row whose rank
 * is not allowed. */
int64_t rows_list(Listing *listing, const Bins *bins, Destinations destinations, bool leaving_only);
/* A stable sort by bin. `starts` has room for `bin_count + 1` numbers. */
void rows_sort(const Listing *listing, int64_t bin_count, int64_t *order, int64_t *starts);

/* Some of the first `before` rows have left, and `after` rows will be live. */
typedef struct {
    const int64_t *rows; /* ascending */
    int64_t count, before, after;
} Holes;

/* How many rows that stay lie beyond the live ones, and so must move into holes. */
int64_t holes_count_movers(Holes holes);
/* Lists those, and the places that they and the arrivals fill. */
void holes_fill(Holes holes, int64_t *movers, int64_t *places);
