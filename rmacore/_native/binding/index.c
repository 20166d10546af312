/* NumPy's indexing of a strided region: integers, slices, `...`, None, and integer arrays or lists
 * of one axis and one length. Python does every other index, and explains a wrong one. */
#include "operands.h"

#define MAX_ITEMS (2 * REGION_MAX_AXES + 1)

/* An index as it is applied, from left to right. */
typedef struct {
    const Axes *from;
    int next;  /* the axis of `from` that the next item is for */
    Axes axes; /* those of the result, but for the one that the arrays make together */
    int array_count;
    struct {
        PyArrayObject *positions; /* of int64 */
        int64_t length, stride;   /* of the axis that they pick from */
    } arrays[REGION_MAX_AXES];
    /* The arrays' axis takes their place if they and the integers are adjacent, else the first. */
    int table_axis, groups;
} Indexing;

static bool append(Axes *axes, int64_t length, int64_t stride)
{
    if (axes->count == REGION_MAX_AXES)
        return false;
    axes->shape[axes->count] = length;
    axes->strides[axes->count++] = stride;
    return true;
}

static bool apply_slice(Indexing *indexing, PyObject *slice, int64_t length, int64_t stride)
{
    Py_ssize_t start, stop, step;
    if (PySlice_Unpack(slice, &start, &stop, &step) < 0)
        return false;
    Py_ssize_t count = PySlice_AdjustIndices(length, &start, &stop, step);
    if (count)
        indexing->axes.offset += start * stride;
    return append(&indexing->axes, count, count > 1 ? step * stride : stride);
}

static bool apply_integer(Indexing *indexing, PyObject *integer, int64_t length, int64_t stride)
{
    int overflow;
    long long position = PyLong_AsLongLongAndOverflow(integer, &overflow);
    if (overflow || (position == -1 && PyErr_Occurred()) || position < -length ||
        position >= length)
        return false;
    indexing->axes.offset += (position < 0 ? position + length : position) * stride;
    return true;
}

/* A new reference to the item as adjacent int64, or NULL. */
static PyArrayObject *positions_in(PyObject *item)
{
    PyArrayObject *array =
        (PyArrayObject *)(PyArray_CheckExact(item) ? Py_NewRef(item) : PyArray_FROM_O(item));
    if (!array || PyArray_NDIM(array) != 1 || !PyArray_ISINTEGER(array)) {
        Py_XDECREF((PyObject *)array);
        return NULL;
    }
    if (PyArray_TYPE(array) == NPY_INT64 && PyArray_ISCARRAY_RO(array))
        return array;
    PyArrayObject *cast = (PyArrayObject *)PyArray_FROM_OTF(
        (PyObject *)array, NPY_INT64, NPY_ARRAY_CARRAY_RO | NPY_ARRAY_FORCECAST);
    /* A huge unsigned position must not pass for a negative one. */
    for (npy_intp i = 0; cast && PyArray_ISUNSIGNED(array) && i < PyArray_DIM(cast, 0); i++)
        if (((int64_t *)PyArray_DATA(cast))[i] < 0)
            Py_CLEAR(cast);
    Py_DECREF((PyObject *)array);
    return cast;
}

static bool apply_array(Indexing *indexing, PyObject *item, int64_t length, int64_t stride)
{
    PyArrayObject *positions = positions_in(item);
    if (!positions)
        return false;
    int i = indexing->array_count++;
    indexing->arrays[i].positions = positions;
    indexing->arrays[i].length = length;
    indexing->arrays[i].stride = stride;
    return PyArray_DIM(positions, 0) == PyArray_DIM(indexing->arrays[0].positions, 0);
}

static bool keep_axes(Indexing *indexing, int end)
{
    for (const Axes *from = indexing->from; indexing->next < end; indexing->next++)
        if (!append(&indexing->axes, from->shape[indexing->next], from->strides[indexing->next]))
            return false;
    return true;
}

static bool apply_index(Indexing *indexing, PyObject *index)
{
    PyObject *items[MAX_ITEMS];
    bool is_tuple = PyTuple_CheckExact(index);
    Py_ssize_t count = is_tuple ? Py_SIZE(index) : 1;
    if (count > MAX_ITEMS)
        return false;
    int unnamed = indexing->from->count, ellipses = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        items[i] = is_tuple ? PyTuple_GetItem(index, i) : index;
        ellipses += items[i] == Py_Ellipsis;
        unnamed -= items[i] != Py_Ellipsis && items[i] != Py_None;
    }
    if (unnamed < 0 || ellipses > 1)
        return false;

    bool in_group = false;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = items[i];
        bool applied, picks = item != Py_None && item != Py_Ellipsis && !PySlice_Check(item);
        if (picks && !in_group)
            indexing->table_axis = indexing->groups++ ? 0 : indexing->axes.count;
        in_group = picks;
        if (item == Py_None) {
            applied = append(&indexing->axes, 1, 0);
        } else if (item == Py_Ellipsis) {
            applied = keep_axes(indexing, indexing->next + unnamed);
        } else {
            int64_t length = indexing->from->shape[indexing->next];
            int64_t stride = indexing->from->strides[indexing->next++];
            if (!picks)
                applied = apply_slice(indexing, item, length, stride);
            else if (PyArray_CheckExact(item) || PyList_CheckExact(item))
                applied = apply_array(indexing, item, length, stride);
            else
                applied = is_integer(item) && apply_integer(indexing, item, length, stride);
        }
        if (!applied)
            return false;
    }
    return keep_axes(indexing, indexing->from->count);
}

/* Sums what the arrays pick into `table`. False if a position is out of bounds. */
static bool fill_table(int64_t *table, int64_t count, const Indexing *indexing)
{
    for (int a = 0; a < indexing->array_count; a++) {
        const int64_t *positions = PyArray_DATA(indexing->arrays[a].positions);
        int64_t length = indexing->arrays[a].length, stride = indexing->arrays[a].stride;
#pragma GCC unroll 4
        for (int64_t i = 0; i < count; i++) {
            int64_t position = positions[i];
            if (__builtin_expect((uint64_t)position >= (uint64_t)length, 0)) {
                if (position >= 0 || position < -length)
                    return false;
                position += length;
            }
            table[i] = (a ? table[i] : 0) + position * stride;
        }
    }
    return true;
}

/* By the whole of each axis that an array picks from, which spares a pass over the table. */
static void widen_bounds(Bounds *bounds, const Indexing *indexing)
{
    for (int a = 0; a < indexing->array_count; a++) {
        int64_t stride = indexing->arrays[a].stride;
        *(stride < 0 ? &bounds->low : &bounds->high) += (indexing->arrays[a].length - 1) * stride;
        bounds->grain |= stride;
    }
}

/* Gives `part` the arrays' axis, and a form with a list of offsets for it. */
static bool add_table(RegionBase *part, const Indexing *indexing)
{
    Axes *axes = &part->axes;
    int64_t count = PyArray_DIM(indexing->arrays[0].positions, 0);
    int at = part->table_axis = indexing->table_axis;
    if (!append(axes, 0, 0))
        return false;
    for (int i = axes->count; --i > at;) {
        axes->shape[i] = axes->shape[i - 1];
        axes->strides[i] = axes->strides[i - 1];
    }
    axes->shape[at] = count;
    axes->strides[at] = 0;
    int64_t nbytes = element_bytes(part->element);
    for (int i = 0; i < axes->count; i++)
        if (!axes->shape[i] || __builtin_mul_overflow(nbytes, axes->shape[i], &nbytes))
            return false;

    int64_t words = STRIDED_CODE_WORDS + count;
    if (!(part->table_code = PyMem_Malloc((size_t)words * sizeof(int64_t))))
        return false;
    int64_t *node = encode_element(part->table_code + words, axes->offset,
                                   element_bytes(part->element), &part->bounds);
    node = encode_axes(node, axes, at + 1, axes->count, &part->bounds);
    int64_t each = node[NODE_BYTES];
    node -= NODE_DATA + count;
    node[NODE_KIND] = NODE_OFFSETS;
    node[NODE_BYTES] = each * count;
    node[NODE_COUNT] = count;
    part->table = node + NODE_DATA;
    if (!fill_table(node + NODE_DATA, count, indexing))
        return false;
    widen_bounds(&part->bounds, indexing);
    node = encode_axes(node, axes, 0, at, &part->bounds);
    *--node = axes->offset;
    part->words = node;
    part->word_count = part->table_code + words - node;
    return true;
}

bool index_region(RegionBase *part, const RegionBase *region, PyObject *index)
{
    Indexing indexing;
    indexing.from = &region->axes;
    indexing.next = indexing.array_count = indexing.groups = indexing.axes.count = 0;
    indexing.axes.offset = region->axes.offset;
    bool done = apply_index(&indexing, index);
    part->axes = indexing.axes;
    part->dense = true;
    if (indexing.array_count) {
        part->kind = REGION_INDEXED;
        part->may_be_distinct = region->distinct;
        done = done && add_table(part, &indexing);
    } else {
        part->kind = REGION_STRIDED;
        part->distinct = region->distinct;
    }
    while (indexing.array_count--)
        Py_DECREF((PyObject *)indexing.arrays[indexing.array_count].positions);
    return done;
}

/* By a hash set of places in the table. It is sparse, so that a probe seldom meets another. */
bool table_is_distinct(const RegionBase *region)
{
    enum { SLOTS_ON_STACK = 4096 };
    const int64_t *table = region->table;
    int64_t count = region->axes.shape[region->table_axis], ascending = 1;
    if (!region->may_be_distinct || count >= INT32_MAX / 4)
        return false;
    while (ascending < count && table[ascending - 1] < table[ascending])
        ascending++;
    if (ascending == count)
        return true;

    int64_t wanted = 8 * count <= SLOTS_ON_STACK ? 8 * count : 4 * count;
    int shift = __builtin_clzll((uint64_t)wanted - 1);
    uint64_t mask = UINT64_MAX >> shift;
    uint32_t on_stack[SLOTS_ON_STACK];
    uint32_t *slots = mask < SLOTS_ON_STACK ? memset(on_stack, 0, (mask + 1) * sizeof *slots)
                                            : PyMem_Calloc(mask + 1, sizeof *slots);
    bool distinct = slots != NULL;
    for (int64_t i = 0; distinct && i < count; i++) {
        uint64_t slot = (uint64_t)table[i] * UINT64_C(0x9e3779b97f4a7c15) >> shift;
        for (; __builtin_expect(slots[slot], 0); slot = (slot + 1) & mask)
            distinct &= table[slots[slot] - 1] != table[i];
        slots[slot] = (uint32_t)i + 1;
    }
    if (slots != on_stack)
        PyMem_Free(slots);
    return distinct;
}
