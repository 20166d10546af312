#include "form.h"

static const int64_t *node_offsets(const int64_t *node) { return node + NODE_DATA; }
static const int64_t *node_ends(const int64_t *node) { return node + NODE_DATA + node[NODE_COUNT]; }

/* What a stride or a list of offsets repeats. */
static const int64_t *loop_body(const int64_t *node)
{
    return node + NODE_DATA + (node[NODE_KIND] == NODE_STRIDE ? 1 : node[NODE_COUNT]);
}

static Row loop_row(const int64_t *node, char *base, int64_t first)
{
    if (node[NODE_KIND] == NODE_STRIDE)
        return (Row){base + first * node[NODE_DATA], node[NODE_DATA], NULL};
    return (Row){base, 0, node_offsets(node) + first};
}

static bool is_loop(const int64_t *node)
{
    return node[NODE_KIND] == NODE_STRIDE || node[NODE_KIND] == NODE_OFFSETS;
}

/* The entry of a node that holds byte *position, which is made relative to that entry. */
static int64_t find_entry(const int64_t *node, int64_t *position)
{
    if (!*position)
        return 0;
    if (is_loop(node)) {
        int64_t each = loop_body(node)[NODE_BYTES], index = *position / each;
        *position %= each;
        return index;
    }
    const int64_t *ends = node_ends(node);
    int64_t low = 0, high = node[NODE_COUNT] - 1;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (ends[middle] > *position)
            high = middle;
        else
            low = middle + 1;
    }
    *position -= low ? ends[low - 1] : 0;
    return low;
}

static void set_row(Cursor *cursor, Row row, int64_t count, int64_t length, int64_t used)
{
    cursor->row = row;
    cursor->count = count;
    cursor->length = length;
    cursor->used = used;
}

static void descend(Cursor *cursor, const int64_t *node, char *base, int64_t position);

/* Goes to byte `position` of the entry that the top frame is at. */
static void enter_entry(Cursor *cursor, int64_t position)
{
    const struct Frame *frame = &cursor->frames[cursor->depth - 1];
    const int64_t *node = frame->node;
    int64_t i = frame->index;
    if (is_loop(node)) {
        descend(cursor, loop_body(node), row_at(loop_row(node, frame->base, i), 0), position);
        return;
    }
    char *base = frame->base + node_offsets(node)[i];
    const int64_t *ends = node_ends(node);
    if (node[NODE_KIND] == NODE_RUNS)
        set_row(cursor, (Row){base, 0, NULL}, 1, ends[i] - (i ? ends[i - 1] : 0), position);
    else
        descend(cursor, node + ends[node[NODE_COUNT] + i], base, position);
}

static void descend(Cursor *cursor, const int64_t *node, char *base, int64_t position)
{
    if (node[NODE_KIND] == NODE_RUN) {
        set_row(cursor, (Row){base, 0, NULL}, 1, node[NODE_BYTES], position);
        return;
    }
    int64_t index = find_entry(node, &position);
    if (is_loop(node) && loop_body(node)[NODE_KIND] == NODE_RUN) {
        set_row(cursor, loop_row(node, base, index), node[NODE_COUNT] - index,
                loop_body(node)[NODE_BYTES], position);
        return;
    }
    cursor->frames[cursor->depth++] = (struct Frame){node, base, index};
    enter_entry(cursor, position);
}

void cursor_seek(Cursor *cursor, Place place)
{
    cursor->depth = 0;
    descend(cursor, form_root(place.code), place.base + place.code[0], place.start);
}

void cursor_next_row(Cursor *cursor)
{
    struct Frame *frame = &cursor->frames[cursor->depth - 1];
    while (++frame->index == frame->node[NODE_COUNT]) {
        cursor->depth--;
        frame--;
    }
    enter_entry(cursor, 0);
}

/* Takes the rest of the current run, up to `limit` bytes. */
static char *take_run(Cursor *cursor, int64_t limit, int64_t *length)
{
    cursor_fill(cursor);
    char *address = row_at(cursor->row, 0) + cursor->used;
    *length = min64(cursor_run_left(cursor), limit);
    cursor_pass(cursor, *length, 1);
    return address;
}

int64_t form_list_runs(Place place, int64_t nbytes, int64_t *offsets, int64_t *lengths,
                       int64_t capacity)
{
    Cursor cursor;
    int64_t count = 0;
    if (nbytes)
        cursor_seek(&cursor, place);
    for (; nbytes && count < capacity; nbytes -= lengths[count++])
        offsets[count] = take_run(&cursor, nbytes, &lengths[count]) - place.base;
    return count;
}

bool form_meets_marks(Place place, uint64_t *bits, const char *origin, int shift, bool mark,
                      bool test)
{
    Cursor cursor;
    int64_t length, left = form_bytes(place.code) - place.start;
    if (left)
        cursor_seek(&cursor, place);
    for (; left; left -= length) {
        int64_t bit = (take_run(&cursor, left, &length) - origin) >> shift;
        for (int64_t end = bit + (length >> shift), taken; bit < end; bit += taken) {
            taken = min64(64 - bit % 64, end - bit);
            uint64_t mask = (UINT64_MAX >> (64 - taken)) << (bit % 64);
            if (test && bits[bit / 64] & mask)
                return true;
            if (mark)
                bits[bit / 64] |= mask;
        }
    }
    return false;
}
