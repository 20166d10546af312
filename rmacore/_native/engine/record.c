#include "record.h"

#include <stdlib.h>
#include <string.h>

#include "reduce.h"

#define STACK_BYTES 2048

static bool is_ordered(int reduction) { return reduction / OP_COUNT > TYPE_U64; }

int64_t record_write(char *record, RecordHead head, int64_t rank, const void *value)
{
    RankSpan own = {(int32_t)rank, (int32_t)rank + 1};
    head.spans = is_ordered(head.reduction);
    memcpy(record, &head, sizeof head);
    memcpy(record + sizeof head, &own, sizeof own);
    /* Not by reading the head back, which would wait for a mailbox's cache line. */
    char *values = record + sizeof head + (size_t)head.spans * sizeof own;
    memcpy(values, value, (size_t)head.nbytes);
    return values + head.nbytes - record;
}

RecordHead record_head(const char *record)
{
    RecordHead head;
    memcpy(&head, record, sizeof head);
    return head;
}

const char *record_values(const char *record)
{
    return record + sizeof(RecordHead) + (size_t)record_head(record).spans * sizeof(RankSpan);
}

static RankSpan span_of(const char *record, int64_t index)
{
    RankSpan span;
    memcpy(&span, record + sizeof(RecordHead) + (size_t)index * sizeof span, sizeof span);
    return span;
}

/* To a multiple of a power of two, as every width is. */
static int64_t rounded_down(int64_t number, int64_t width) { return number & -width; }

/* How many ranks the largest subtree that begins at `first` has room for. */
static int64_t subtree_width(int64_t first, int64_t size)
{
    int64_t width = 1;
    while (width < size && rounded_down(first, width * FOLD_WIDTH) == first)
        width *= FOLD_WIDTH;
    return width;
}

/* Where the ranks of a span's first value end: a whole subtree, or the leading children of one. */
static int32_t value_end(RankSpan span, int64_t size)
{
    int64_t width = subtree_width(span.first, size), ranks = span.end - span.first;
    if (min64(span.first + width, size) <= span.end)
        return (int32_t)min64(span.first + width, size);
    while (width > ranks)
        width /= FOLD_WIDTH;
    return (int32_t)(span.first + rounded_down(ranks, width));
}

static int64_t count_values(RankSpan span, int64_t size)
{
    int64_t count = 0;
    for (; span.first < span.end; count++)
        span.first = value_end(span, size);
    return count;
}

int64_t record_length(const char *record, int64_t size)
{
    RecordHead head = record_head(record);
    int64_t values = !head.spans;
    for (int64_t i = 0; i < head.spans; i++)
        values += count_values(span_of(record, i), size);
    return record_values(record) - record + values * head.nbytes;
}

/* Whether `right` is a whole subtree, and `left` is all its elder siblings. */
static bool can_fold(RankSpan left, RankSpan right, int64_t size)
{
    int64_t width = subtree_width(right.first, size);
    return left.end == right.first && right.end == min64(right.first + width, size) &&
           left.first == rounded_down(right.first, width * FOLD_WIDTH);
}

/* The values so far, in rank order, each folded as far as the tree allows. */
typedef struct {
    RankSpan *spans;
    char *values;
    int64_t count, nbytes, size;
    int reduction;
} Fold;

static void push(Fold *fold, RankSpan span, const char *value)
{
    int64_t top = fold->count;
    while (top && can_fold(fold->spans[top - 1], span, fold->size)) {
        char *left = fold->values + --top * fold->nbytes;
        fold_run(left, value, fold->nbytes, fold->reduction);
        span.first = fold->spans[top].first;
        value = left;
    }
    if (top == fold->count)
        memcpy(fold->values + top * fold->nbytes, value, (size_t)fold->nbytes);
    fold->spans[top] = span;
    fold->count = top + 1;
}

typedef struct {
    RankSpan span;
    const char *values;
} Source;

static int by_first_rank(const void *one, const void *other)
{
    return ((const Source *)one)->span.first - ((const Source *)other)->span.first;
}

static void list_sources(Source *sources, const char *const *records, int64_t count, int64_t size)
{
    Source *next = sources;
    bool sorted = true;
    for (int64_t i = 0; i < count; i++) {
        RecordHead head = record_head(records[i]);
        const char *values = record_values(records[i]);
        for (int64_t j = 0; j < head.spans; j++, next++) {
            *next = (Source){span_of(records[i], j), values};
            values += count_values(next->span, size) * head.nbytes;
            sorted &= next == sources || next[-1].span.first < next->span.first;
        }
    }
    if (!sorted)
        qsort(sources, (size_t)(next - sources), sizeof *sources, by_first_rank);
}

/* Writes the spans, joining those that touch, and the values. Returns the record's length. */
static int64_t write_fold(char *merged, RecordHead head, const Fold *fold)
{
    char *next = merged + sizeof head;
    head.spans = 0;
    for (int64_t i = 0; i < fold->count; head.spans++, next += sizeof(RankSpan)) {
        RankSpan span = fold->spans[i++];
        while (i < fold->count && fold->spans[i].first == span.end)
            span.end = fold->spans[i++].end;
        memcpy(next, &span, sizeof span);
    }
    memcpy(merged, &head, sizeof head);
    memcpy(next, fold->values, (size_t)(fold->count * head.nbytes));
    return next + fold->count * head.nbytes - merged;
}

static int64_t merge_in_order(char *merged, RecordHead head, const char *const *records,
                              int64_t count, int64_t size)
{
    int64_t spans = 0, values = 0;
    for (int64_t i = 0; i < count; i++)
        for (int64_t j = 0; j < record_head(records[i]).spans; j++, spans++)
            values += count_values(span_of(records[i], j), size);

    _Alignas(Source) char on_stack[STACK_BYTES];
    size_t bookkeeping = (size_t)spans * sizeof(Source) + (size_t)values * sizeof(RankSpan);
    size_t needed = bookkeeping + (size_t)(values * head.nbytes);
    char *memory = needed <= sizeof on_stack ? on_stack : malloc(needed);
    if (!memory)
        return -1;
    Source *sources = (Source *)memory;
    Fold fold = {(RankSpan *)(sources + spans), memory + bookkeeping, 0, head.nbytes, size,
                 head.reduction};
    list_sources(sources, records, count, size);
    for (Source *source = sources; source < sources + spans; source++) {
        for (RankSpan rest = source->span; rest.first < rest.end; source->values += head.nbytes) {
            RankSpan span = {rest.first, value_end(rest, size)};
            push(&fold, span, source->values);
            rest.first = span.end;
        }
    }
    int64_t length = write_fold(merged, head, &fold);
    if (memory != on_stack)
        free(memory);
    return length;
}

int64_t records_merge(char *merged, const char *const *records, int64_t count, int64_t size)
{
    RecordHead head = record_head(records[0]);
    for (int64_t i = 1; i < count; i++) {
        RecordHead other = record_head(records[i]);
        head.bits |= other.bits;
        if (other.call != head.call)
            head.bits |= RECORD_CALLS_DIFFER;
        if (other.label != head.label || other.reduction != head.reduction ||
            other.nbytes != head.nbytes)
            head.bits |= RECORD_LABELS_DIFFER;
    }
    if (head.bits)
        head.nbytes = head.spans = 0;
    if (head.spans)
        return merge_in_order(merged, head, records, count, size);
    memcpy(merged, &head, sizeof head);
    memcpy(merged + sizeof head, records[0] + sizeof head, (size_t)head.nbytes);
    for (int64_t i = 1; head.nbytes && i < count; i++)
        fold_run(merged + sizeof head, records[i] + sizeof head, head.nbytes, head.reduction);
    return (int64_t)sizeof head + head.nbytes;
}
