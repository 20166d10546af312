/* fetch_add, swap and compare_swap, each in one call. */
#include "operands.h"

#include "engine/fetch.h"

PyObject *region_fetch_names[3];

static bool takes_atomics(const RegionBase *region)
{
    const StorageBase *storage = region->storage;
    return (is_far(storage) || (storage->address && storage->doorbell)) && region->dense &&
           PyTypeNum_ISINTEGER(native_type(region->element)) && element_bytes(region->element) >= 4;
}

static PyObject *as_integer(uint64_t bits, PyObject *dtype)
{
    if (!PyTypeNum_ISSIGNED(native_type(dtype)))
        return PyLong_FromUnsignedLongLong(bits);
    return PyLong_FromLongLong(element_bytes(dtype) == 4 ? (int32_t)bits : (int64_t)bits);
}

/* The helpers below return NULL with no error set for what they leave to Python. */

static void store_integer(char *place, int width, uint64_t bits)
{
    if (width == 4)
        *(uint32_t *)place = (uint32_t)bits;
    else
        *(uint64_t *)place = bits;
}

static PyObject *fetch_one_far(const RegionBase *region, int64_t offset, FetchOp op, uint64_t given,
                               uint64_t wanted)
{
    const StorageBase *storage = region->storage;
    int width = (int)element_bytes(region->element);
    /* The operation may outlive this call, so its words are not on the stack. */
    PyObject *words = PyBytes_FromStringAndSize(NULL, 2 * sizeof given);
    if (!words)
        return NULL;
    char *value = PyBytes_AsString(words), *expected = value + sizeof given;
    store_integer(value, width, given);
    store_integer(expected, width, wanted);
    const int64_t run[] = {0, NODE_RUN, width};
    Operation operation = {
        .kind = OPERATION_FETCH, .rank = storage->rank, .nbytes = width,
        .here = {value, run, 0}, .here_words = 3,
        .key = storage->key, .there = {AS_POINTER(offset), run, 0}, .there_words = 3,
        .expected = op == FETCH_COMPARE_SWAP ? expected : NULL,
        .detail = FETCH_DETAIL(op, width), .slot = NO_SLOT,
    };
    PyObject *old = NULL;
    if (perform(storage->messenger, &operation, words))
        old = as_integer(width == 4 ? *(uint32_t *)value : *(uint64_t *)value, region->element);
    Py_DECREF(words);
    return old;
}

static PyObject *fetch_one(const RegionBase *region, int64_t offset, FetchOp op, PyObject *operand,
                           PyObject *expected)
{
    uint64_t given, wanted = 0;
    PyObject *dtype = region->element;
    int width = (int)element_bytes(dtype);
    int64_t address = region->storage->address + offset;
    if (address & (width - 1) ||
        !read_integer(&given, operand, dtype, op == FETCH_ADD) ||
        (expected && !read_integer(&wanted, expected, dtype, false)))
        return NULL;
    if (is_far(region->storage))
        return fetch_one_far(region, offset, op, given, wanted);
    return as_integer(fetch_word(AS_POINTER(address), width, op, given, wanted), dtype);
}

/* `values` gets the old values. */
static bool fetch_many_far(Operation *operation, const RegionBase *region, FetchOp op,
                           PyObject *values, PyObject *wanted)
{
    const int64_t run[] = {0, NODE_RUN, operation->nbytes};
    operation->here = (Place){PyArray_DATA((PyArrayObject *)values), run, 0};
    operation->here_words = 3;
    operation->expected = wanted ? PyArray_DATA((PyArrayObject *)wanted) : NULL;
    operation->detail = FETCH_DETAIL(op, (int)element_bytes(region->element));
    PyObject *owner = PyTuple_Pack(wanted ? 2 : 1, values, wanted);
    bool is_done = owner && perform(region->storage->messenger, operation, owner);
    Py_XDECREF(owner);
    return is_done;
}

/* A new array of the target's shape that holds an operand. */
static PyObject *packed(PyObject *operand, const RegionBase *region, const End *target,
                        bool may_decrement)
{
    End source, adjacent;
    if (!read_source(&source, operand, region, target, may_decrement) ||
        encode(&source) != form_bytes(target->code))
        return NULL;
    PyObject *array = new_array_like(region);
    if (array && read_array(&adjacent, (PyArrayObject *)array, false)) {
        int64_t nbytes = encode(&adjacent);
        transfer_sharing_gil(&(Transfer){start_of(&adjacent), start_of(&source), nbytes, 0});
    }
    return array;
}

static PyObject *fetch_any(RegionBase *region, FetchOp op, PyObject *operand, PyObject *expected)
{
    End target;
    if (region->kind == REGION_TYPED || !read_region(&target, region, TO_UPDATE))
        return NULL;
    int64_t nbytes = encode(&target);
    int width = (int)element_bytes(region->element);
    if (nbytes == width && is_integer(operand) && (!expected || is_integer(expected))) {
        int64_t offset, length;
        Place place = {AS_POINTER(INT64_C(1) << 62), target.code, 0};
        form_list_runs(place, width, &offset, &length, 1);
        return fetch_one(region, offset, op, operand, expected);
    }
    /* Whether an array of no axes counts as a number is for Python to say. */
    Operation operation;
    bool by_message = is_far(region->storage);
    if (nbytes == width || !is_aligned(&target) ||
        (by_message &&
         !describe_far(&operation, OPERATION_FETCH, &target, &target, region->storage)))
        return NULL;

    PyObject *wanted = expected ? packed(expected, region, &target, false) : NULL;
    PyObject *values =
        wanted || !expected ? packed(operand, region, &target, op == FETCH_ADD) : NULL;
    if (values && by_message) {
        if (nbytes && !fetch_many_far(&operation, region, op, values, wanted))
            Py_CLEAR(values);
    } else if (values) {
        void *data = PyArray_DATA((PyArrayObject *)values);
        const void *wanted_data = wanted ? PyArray_DATA((PyArrayObject *)wanted) : NULL;
        SHARING_GIL(nbytes,
                    fetch_elements(start_of(&target), nbytes, width, op, data, wanted_data));
    }
    Py_XDECREF(wanted);
    return values;
}

static PyObject *fetch(PyObject *self, FetchOp op, PyObject *operand, PyObject *expected)
{
    RegionBase *region = (RegionBase *)self;
    if (!serve_far_peers(region->storage) || !takes_atomics(region))
        return NULL;
    const StorageBase *storage = region->storage;
    Doorbell *bell = AS_POINTER(storage->doorbell);
    PyObject *old = region->kind == REGION_STRIDED && !region->axes.count
                        ? fetch_one(region, region->axes.offset, op, operand, expected)
                        : fetch_any(region, op, operand, expected);
    /* The owner may be asleep in wait_value. */
    if (old && bell)
        doorbell_ring(bell);
    return old;
}

enum { NAME_N, NAME_EXPECTED, NAME_NEW };

PyObject *region_fetch_add(PyObject *self, PyObject *const *args, Py_ssize_t count,
                           PyObject *keywords)
{
    PyObject *n = NULL, *old = NULL;
    if (parse_arguments(args, count, keywords, region_fetch_names + NAME_N, 1, 1, &n) && n)
        old = fetch(self, FETCH_ADD, n, NULL);
    return old || PyErr_Occurred() ? old : fall_back(self, "_fetch_add", args, count, keywords);
}

PyObject *region_swap(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    PyObject *new = NULL, *old = NULL;
    if (parse_arguments(args, count, keywords, region_fetch_names + NAME_NEW, 1, 1, &new) && new)
        old = fetch(self, FETCH_SWAP, new, NULL);
    return old || PyErr_Occurred() ? old : fall_back(self, "_swap", args, count, keywords);
}

PyObject *region_compare_swap(PyObject *self, PyObject *const *args, Py_ssize_t count,
                              PyObject *keywords)
{
    enum { EXPECTED, NEW, TOTAL };
    PyObject *given[TOTAL] = {NULL}, *old = NULL;
    if (parse_arguments(args, count, keywords, region_fetch_names + NAME_EXPECTED, TOTAL, TOTAL,
                        given) &&
        given[EXPECTED] && given[NEW])
        old = fetch(self, FETCH_COMPARE_SWAP, given[NEW], given[EXPECTED]);
    return old || PyErr_Occurred() ? old : fall_back(self, "_compare_swap", args, count, keywords);
}
