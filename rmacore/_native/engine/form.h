/* Reading the normal form. `Form.code` in rmacore/_memory/forms.py describes its words. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { NODE_RUN, NODE_STRIDE, NODE_OFFSETS, NODE_RUNS, NODE_PARTS };
/* The words of a node. */
enum { NODE_KIND, NODE_BYTES, NODE_COUNT, NODE_DATA };

/* Every loop at least doubles the size, so there are under 64; datatypes nest parts 64 deep. */
#define FORM_MAX_DEPTH 136

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t abs64(int64_t a) { return a < 0 ? -a : a; }

static inline const int64_t *form_root(const int64_t *code) { return code + 1; }
static inline int64_t form_bytes(const int64_t *code) { return form_root(code)[NODE_BYTES]; }
static inline bool is_run(const int64_t *code) { return form_root(code)[NODE_KIND] == NODE_RUN; }

/* A place in the sequence of bytes that `code` describes, when laid over `base`. */
typedef struct {
    char *base;
    const int64_t *code;
    int64_t start;
} Place;

/* Where a row of runs begins: at base + offsets[i] if there are offsets, else at base + i * step. */
typedef struct {
    char *base;
    int64_t step;
    const int64_t *offsets;
} Row;

static inline char *row_at(Row row, int64_t i)
{
    return row.base + (row.offsets ? row.offsets[i] : i * row.step);
}

/* Walks a form one row of equal runs at a time. */
typedef struct {
    Row row;
    int64_t count;  /* runs left in the row */
    int64_t length; /* of each */
    int64_t used;   /* bytes of the first that are behind us */
    int depth;
    struct Frame {
        const int64_t *node;
        char *base;
        int64_t index;
    } frames[FORM_MAX_DEPTH];
} Cursor;

/* The place must be before the form's end. */
void cursor_seek(Cursor *cursor, Place place);
/* Moves to the next row. There must be one. */
void cursor_next_row(Cursor *cursor);

/* Makes sure that a run is under the cursor. There must be bytes left. */
static inline void cursor_fill(Cursor *cursor)
{
    if (!cursor->count)
        cursor_next_row(cursor);
}

static inline int64_t cursor_run_left(const Cursor *cursor)
{
    return cursor->length - cursor->used;
}

/* What lies ahead as a row of pieces of `length` bytes, at most the rest of the current run. */
static inline Row cursor_pieces(const Cursor *cursor, int64_t length, int64_t *count)
{
    if (length == cursor->length) {
        *count = cursor->count;
        return cursor->row;
    }
    *count = cursor_run_left(cursor) / length;
    return (Row){row_at(cursor->row, 0) + cursor->used, length, NULL};
}

/* Passes `count` of those pieces. */
static inline void cursor_pass(Cursor *cursor, int64_t length, int64_t count)
{
    if (length != cursor->length) {
        cursor->used += length * count;
        if (cursor->used < cursor->length)
            return;
        cursor->used = 0;
        count = 1;
    }
    cursor->count -= count;
    if (cursor->row.offsets)
        cursor->row.offsets += count;
    else if (cursor->count)
        cursor->row.base += count * cursor->row.step;
}

/* Lists up to `capacity` runs of the next `nbytes` bytes, relative to place.base. Returns how many. */
int64_t form_list_runs(Place place, int64_t nbytes, int64_t *offsets, int64_t *lengths,
                       int64_t capacity);

/* With `test`, whether any of the bytes has its bit set; with `mark`, sets each bit after that.
 * Bit i stands for the bytes from origin + (i << shift), and no run splits such a group. */
bool form_meets_marks(Place place, uint64_t *bits, const char *origin, int shift, bool mark,
                      bool test);
