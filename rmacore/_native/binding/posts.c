/* Broadcast, gather and alltoallv of plain arrays that fit a mailbox, behind the round's record.
 *
 * A sender copies in before it meets the others, so its work overlaps theirs in the call before.
 * A rank with anything else, wrong arguments included, posts no label. All then go the general way
 * in rmacore/_team/collectives/, with nothing written. */
#include "rounds.h"

#include <string.h>

#include "engine/kernels.h"

#define MOST_RANKS 64
#define NO_ARRAY (-1)

/* It has no padding, and lengths beyond the axes are 0. */
typedef struct {
    int32_t type, axes;
    npy_intp shape[REGION_MAX_AXES];
} ArrayKind;

typedef struct {
    int32_t first, count;
} RowRange;

typedef struct {
    RecordHead head;
    ArrayKind kind;
    RowRange ranges[]; /* of rows, for each receiver. The data follows. */
} Post;

/* The array, if it is a contiguous one of NumPy's own numbers. */
static PyArrayObject *plain(PyObject *object)
{
    PyArrayObject *array = (PyArrayObject *)object;
    bool is_plain = PyArray_CheckExact(object) && PyTypeNum_ISNUMBER(PyArray_TYPE(array)) &&
                    PyArray_IS_C_CONTIGUOUS(array) && PyArray_ISNOTSWAPPED(array) &&
                    PyArray_NDIM(array) <= REGION_MAX_AXES;
    return is_plain ? array : NULL;
}

static ArrayKind kind_of(PyArrayObject *array)
{
    if (!array)
        return (ArrayKind){.type = NO_ARRAY};
    ArrayKind kind = {PyArray_TYPE(array), PyArray_NDIM(array), {0}};
    for (int axis = 0; axis < kind.axes; axis++)
        kind.shape[axis] = PyArray_DIM(array, axis);
    return kind;
}

static bool are_alike(ArrayKind one, ArrayKind other) { return !memcmp(&one, &other, sizeof one); }

/* From 0 up to `end`; otherwise -1. */
static int64_t read_index(PyObject *object, int64_t end)
{
    int overflow;
    int64_t index = PyLong_CheckExact(object) ? PyLong_AsLongLongAndOverflow(object, &overflow) : -1;
    return 0 <= index && index < end ? index : -1;
}

/* Where the data starts in a post, which is on a cache line. */
static int64_t data_offset(int64_t ranges)
{
    int64_t taken = (int64_t)(sizeof(Mailbox) + sizeof(Post) + (size_t)ranges * sizeof(RowRange));
    return (taken + LINE - 1) / LINE * LINE - (int64_t)sizeof(Mailbox);
}

static bool has_room(const Mailboxes *all, PyArrayObject *array, int64_t ranges)
{
    return data_offset(ranges) + PyArray_NBYTES(array) <= mailbox_room(all);
}

static const Post *post_of(const Mailboxes *all, int64_t rank)
{
    return (const Post *)posted_record(all, rank);
}

/* Meets the others, with `label` in the post's record. False on an error. */
static bool post_with_label(CallsBase *self, PyObject *bare, uint64_t label)
{
    Post *post = (Post *)next_post(&self->mailboxes->all);
    post->head = record_head(PyBytes_AsString(bare));
    post->head.label = label;
    return meet(self, sizeof(RecordHead));
}

PyObject *broadcast_by_post(PyObject *object, PyObject *const *args, Py_ssize_t count)
{
    enum { BARE, VALUE, ROOT, OUT };
    (void)count;
    CallsBase *self = (CallsBase *)object;
    const Mailboxes *all = &self->mailboxes->all;
    int64_t root = read_index(args[ROOT], all->size);
    PyArrayObject *out = plain(args[OUT]), *own = all->rank == root ? plain(args[VALUE]) : out;
    bool rides = root >= 0 && (args[OUT] == Py_None || (out && PyArray_ISWRITEABLE(out)));
    if (all->rank == root) {
        rides = rides && own && has_room(all, own, 0) &&
                (!out || are_alike(kind_of(own), kind_of(out)));
        if (rides)
            copy_run(next_post(all) + data_offset(0), PyArray_DATA(own), PyArray_NBYTES(own), false);
    }
    ((Post *)next_post(all))->kind = kind_of(own);
    if (!post_with_label(self, args[BARE], rides ? (uint64_t)root + 1 : 0))
        return NULL;
    if (!rides || !heads_are_alike(all))
        return merged_posts(all);

    ArrayKind kind = post_of(all, root)->kind;
    for (int64_t rank = 0; rank < all->size; rank++)
        if (post_of(all, rank)->kind.type != NO_ARRAY && !are_alike(post_of(all, rank)->kind, kind))
            return merged_posts(all);
    PyObject *result = out ? Py_NewRef(args[OUT])
                           : PyArray_SimpleNew(kind.axes, kind.shape, kind.type);
    if (result && !(all->rank == root && out == own))
        copy_run(PyArray_DATA((PyArrayObject *)result), posted_record(all, root) + data_offset(0),
                 PyArray_NBYTES((PyArrayObject *)result), false);
    return result;
}

static int64_t row_bytes(PyArrayObject *array)
{
    int64_t nbytes = PyArray_ITEMSIZE(array);
    for (int axis = 1; axis < PyArray_NDIM(array); axis++)
        nbytes *= PyArray_DIM(array, axis);
    return nbytes;
}

static PyArrayObject *plain_rows(const Mailboxes *all, PyObject *object)
{
    PyArrayObject *array = plain(object);
    bool fit = array && all->size <= MOST_RANKS && PyArray_NDIM(array) &&
               PyArray_DIM(array, 0) <= INT32_MAX && has_room(all, array, all->size);
    return fit ? array : NULL;
}

/* Copies the rows from `first` up to `end` into the next post, at their place in the array. */
static void post_rows(const Mailboxes *all, PyArrayObject *array, int64_t first, int64_t end)
{
    int64_t row = row_bytes(array);
    copy_run(next_post(all) + data_offset(all->size) + first * row,
             PyArray_BYTES(array) + first * row, (end - first) * row, false);
}

/* Meets the others, with the ranges in the next post. Returns the rows that they sent, one after
 * another, or the merged record. A rank that `wants` none gets None. */
static PyObject *swap_rows(CallsBase *self, PyObject *bare, uint64_t label, PyArrayObject *array,
                           bool wants)
{
    const Mailboxes *all = &self->mailboxes->all;
    ArrayKind kind = kind_of(array);
    kind.shape[0] = 0;
    ((Post *)next_post(all))->kind = kind;
    if (!post_with_label(self, bare, label))
        return NULL;
    if (!label || !heads_are_alike(all))
        return merged_posts(all);
    npy_intp rows = 0;
    for (int64_t rank = 0; rank < all->size; rank++) {
        if (!are_alike(post_of(all, rank)->kind, kind))
            return merged_posts(all);
        rows += post_of(all, rank)->ranges[all->rank].count;
    }
    if (!wants)
        Py_RETURN_NONE;

    kind.shape[0] = rows;
    PyObject *result = PyArray_SimpleNew(kind.axes, kind.shape, kind.type);
    int64_t row = row_bytes(array), done = 0;
    for (int64_t rank = 0; result && rank < all->size; rank++) {
        RowRange range = post_of(all, rank)->ranges[all->rank];
        const char *data = rank == all->rank ? PyArray_BYTES(array)
                                             : posted_record(all, rank) + data_offset(all->size);
        copy_run(PyArray_BYTES((PyArrayObject *)result) + done, data + range.first * row,
                 range.count * row, false);
        done += range.count * row;
    }
    return result;
}

/* Whether `counts` is a list or an array of integers that add up to `rows`. */
static bool read_ranges(PyObject *counts, int64_t rows, int64_t size, RowRange *ranges)
{
    PyArrayObject *array = plain(counts);
    bool listed = PyList_CheckExact(counts) && PyList_Size(counts) == size;
    if (!listed && !(array && PyArray_TYPE(array) == NPY_INT64 && PyArray_NDIM(array) == 1 &&
                     PyArray_DIM(array, 0) == size && PyArray_ISALIGNED(array)))
        return false;
    int64_t first = 0;
    for (int64_t rank = 0; rank < size; rank++) {
        int64_t count = listed ? read_index(PyList_GetItem(counts, rank), rows + 1)
                               : ((const int64_t *)PyArray_DATA(array))[rank];
        if (count < 0 || count > rows - first)
            return false;
        ranges[rank] = (RowRange){(int32_t)first, (int32_t)count};
        first += count;
    }
    return first == rows;
}

PyObject *alltoallv_by_post(PyObject *object, PyObject *const *args, Py_ssize_t count)
{
    enum { BARE, ARRAY, COUNTS };
    (void)count;
    CallsBase *self = (CallsBase *)object;
    const Mailboxes *all = &self->mailboxes->all;
    PyArrayObject *array = plain_rows(all, args[ARRAY]);
    RowRange *ranges = ((Post *)next_post(all))->ranges;
    bool rides = array && read_ranges(args[COUNTS], PyArray_DIM(array, 0), all->size, ranges);
    if (rides) {
        RowRange own = ranges[all->rank];
        post_rows(all, array, 0, own.first);
        post_rows(all, array, own.first + own.count, PyArray_DIM(array, 0));
    }
    PyObject *rows = swap_rows(self, args[BARE], rides, array, true);
    if (!rows || PyBytes_CheckExact(rows))
        return rows;
    npy_intp size = all->size;
    PyObject *counts = PyArray_SimpleNew(1, &size, NPY_INT64);
    for (int64_t rank = 0; counts && rank < size; rank++)
        ((int64_t *)PyArray_DATA((PyArrayObject *)counts))[rank] =
            post_of(all, rank)->ranges[all->rank].count;
    return Py_BuildValue("NN", rows, counts);
}

static bool begins_with_axes(PyArrayObject *array, PyObject *shape)
{
    Py_ssize_t axes = PyTuple_Size(shape);
    bool begins = axes <= PyArray_NDIM(array);
    for (int axis = 0; begins && axis < axes; axis++)
        begins = PyArray_DIM(array, axis) == PyLong_AsSsize_t(PyTuple_GetItem(shape, axis));
    return begins;
}

PyObject *gather_by_post(PyObject *object, PyObject *const *args, Py_ssize_t count)
{
    enum { BARE, PART, STACKING, ROOT };
    (void)count;
    CallsBase *self = (CallsBase *)object;
    const Mailboxes *all = &self->mailboxes->all;
    PyArrayObject *part = plain_rows(all, args[PART]);
    bool to_all = args[ROOT] == Py_None;
    int64_t root = to_all ? all->size : read_index(args[ROOT], all->size);
    uint64_t label = 0;
    if (part && root >= 0 && args[STACKING] != Py_None &&
        begins_with_axes(part, PyTuple_GetItem(args[STACKING], 1))) {
        label = PyLong_AsUnsignedLongLong(PyTuple_GetItem(args[STACKING], 0)) + (uint64_t)root;
        int32_t rows = (int32_t)PyArray_DIM(part, 0);
        for (int64_t rank = 0; rank < all->size; rank++)
            ((Post *)next_post(all))->ranges[rank] = (RowRange){0, rows};
        if (all->rank != root)
            post_rows(all, part, 0, rows);
    }
    return swap_rows(self, args[BARE], label, part, to_all || all->rank == root);
}
