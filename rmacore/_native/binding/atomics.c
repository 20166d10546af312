/* fetch_add, swap and compare_swap on mapped memory, each in one call. */
#include "operands.h"

#include "engine/fetch.h"

PyObject *region_fetch_names[3];

static bool takes_atomics(const RegionBase *region)
{
    const StorageBase *storage = region->storage;
    return storage->address && storage->doorbell && region->dense &&
           PyTypeNum_ISINTEGER(native_type(region->element)) && element_bytes(region->element) >= 4;
}

static PyObject *as_integer(uint64_t bits, PyObject *dtype)
{
    if (!PyTypeNum_ISSIGNED(native_type(dtype)))
        return PyLong_FromUnsignedLongLong(bits);
    return PyLong_FromLongLong(element_bytes(dtype) == 4 ? (int32_t)bits : (int64_t)bits);
}

/* The helpers below return NULL with no error set for what they leave to Python. */

static PyObject *fetch_one(char *address, PyObject *dtype, FetchOp op, PyObject *operand,
                           PyObject *expected)
{
    uint64_t given, wanted = 0;
    int width = (int)element_bytes(dtype);
    if ((uintptr_t)address & (uintptr_t)(width - 1) ||
        !read_integer(&given, operand, dtype, op == FETCH_ADD) ||
        (expected && !read_integer(&wanted, expected, dtype, false)))
        return NULL;
    return as_integer(fetch_word(address, width, op, given, wanted), dtype);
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
        Cursor cursor;
        cursor_seek(&cursor, start_of(&target));
        return fetch_one(row_at(cursor.row, 0), region->element, op, operand, expected);
    }
    /* Whether an array of no axes counts as a number is for Python to say. */
    if (nbytes == width || !is_aligned(&target))
        return NULL;

    PyObject *wanted = expected ? packed(expected, region, &target, false) : NULL;
    PyObject *values =
        wanted || !expected ? packed(operand, region, &target, op == FETCH_ADD) : NULL;
    if (values) {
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
    if (!takes_atomics(region))
        return NULL;
    const StorageBase *storage = region->storage;
    Doorbell *bell = AS_POINTER(storage->doorbell);
    PyObject *old = region->kind == REGION_STRIDED && !region->axes.count
                        ? fetch_one((char *)AS_POINTER(storage->address) + region->axes.offset,
                                    region->element, op, operand, expected)
                        : fetch_any(region, op, operand, expected);
    /* The owner may be asleep in wait_value. */
    if (old)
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
