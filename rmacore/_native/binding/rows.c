#include "rows.h"

#include <stdlib.h>

PyObject *new_numbers(int64_t count)
{
    npy_intp length = count;
    return PyArray_SimpleNew(1, &length, NPY_INT64);
}

static PyObject *sorted_rows(const Listing *listing, int64_t bin_count, bool with_holes,
                             Py_ssize_t given)
{
    PyObject *order = new_numbers(listing->count), *starts = new_numbers(bin_count + 1);
    PyObject *holes = with_holes ? new_numbers(listing->count) : Py_NewRef(Py_None), *result = NULL;
    if (order && starts && holes) {
        rows_sort(listing, bin_count, numbers_of(order), numbers_of(starts));
        for (int64_t i = 0; with_holes && i < listing->count; i++)
            numbers_of(holes)[i] = listing->entries[i].row;
        result = Py_BuildValue("OOOn", order, starts, holes, given);
    }
    Py_XDECREF(order);
    Py_XDECREF(starts);
    Py_XDECREF(holes);
    return result;
}

PyObject *sort_rows(const Bins *bins, PyObject *dest_ranks, bool leaving_only)
{
    PyArrayObject *ranks = (PyArrayObject *)dest_ranks;
    if (!PyArray_CheckExact(dest_ranks) || PyArray_NDIM(ranks) != 1 || !PyArray_ISSIGNED(ranks) ||
        !PyArray_ISCARRAY_RO(ranks) || PyArray_ITEMSIZE(ranks) < 4)
        Py_RETURN_NONE;
    Destinations destinations = {PyArray_DATA(ranks), PyArray_DIM(ranks, 0),
                                 PyArray_ITEMSIZE(ranks) == 4};
    Listing listing = {0};
    int64_t outcome = rows_list(&listing, bins, destinations, leaving_only);
    PyObject *result = outcome == ROWS_LISTED
                           ? sorted_rows(&listing, bins->count + 1, leaving_only, destinations.count)
                       : outcome == ROWS_NO_MEMORY ? PyErr_NoMemory()
                                                   : PyLong_FromLongLong(outcome);
    free(listing.entries);
    return result;
}

PyObject *plan_filling(PyObject *rows, int64_t before, int64_t after)
{
    Holes holes = {numbers_of(rows), length_of(rows), before, after};
    int64_t moving = holes_count_movers(holes), arriving = holes.after - holes.before + holes.count;
    PyObject *movers = new_numbers(moving), *places = new_numbers(moving + arriving),
             *result = NULL;
    if (movers && places) {
        holes_fill(holes, numbers_of(movers), numbers_of(places));
        result = PyTuple_Pack(2, movers, places);
    }
    Py_XDECREF(movers);
    Py_XDECREF(places);
    return result;
}

PyObject *fill_holes(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *holes;
    long long before, after;
    return PyArg_ParseTuple(args, "OLL", &holes, &before, &after)
               ? plan_filling(holes, before, after)
               : NULL;
}

PyObject *as_arrays(PyObject *given)
{
    return PyList_Check(given) || PyTuple_Check(given) ? PySequence_Tuple(given)
                                                       : PyTuple_Pack(1, given);
}

static PyArrayObject *array_at(PyObject *arrays, Py_ssize_t i)
{
    return (PyArrayObject *)PyTuple_GetItem(arrays, i);
}

PyObject *layout_key(PyObject *arrays, int64_t count, bool exact)
{
    Py_ssize_t words = 0;
    for (Py_ssize_t i = 0; i < PyTuple_Size(arrays); i++) {
        PyArrayObject *array = array_at(arrays, i);
        if (!PyArray_CheckExact((PyObject *)array) || !PyArray_NDIM(array) ||
            PyArray_DIM(array, 0) < count || (exact && PyArray_DIM(array, 0) > count))
            Py_RETURN_NONE;
        words += 2 * PyArray_NDIM(array);
    }
    PyObject *key = PyBytes_FromStringAndSize(NULL, words * (Py_ssize_t)sizeof(int64_t));
    int64_t *word = key ? (int64_t *)PyBytes_AsString(key) : NULL;
    for (Py_ssize_t i = 0; key && i < PyTuple_Size(arrays); i++) {
        PyArrayObject *array = array_at(arrays, i);
        *word++ = (intptr_t)PyArray_DESCR(array);
        /* No rows are plain whatever their strides, so they must not share a key with some. */
        *word++ = PyArray_DIM(array, 0) ? PyArray_NDIM(array) : -PyArray_NDIM(array);
        for (int axis = 1; axis < PyArray_NDIM(array); axis++)
            *word++ = PyArray_DIM(array, axis), *word++ = PyArray_STRIDE(array, axis);
    }
    return key;
}

bool are_apart_and_writable(PyObject *arrays)
{
    for (Py_ssize_t i = 0; i < PyTuple_Size(arrays); i++) {
        PyArrayObject *one = array_at(arrays, i);
        if (!PyArray_ISWRITEABLE(one) || !PyArray_IS_C_CONTIGUOUS(one))
            return false;
        for (Py_ssize_t j = 0; j < i; j++) {
            PyArrayObject *other = array_at(arrays, j);
            if (PyArray_BYTES(one) < PyArray_BYTES(other) + PyArray_NBYTES(other) &&
                PyArray_BYTES(other) < PyArray_BYTES(one) + PyArray_NBYTES(one))
                return false;
        }
    }
    return true;
}

PyObject *new_arrays_like(PyObject *arrays, int64_t count)
{
    PyObject *made = PyTuple_New(PyTuple_Size(arrays));
    for (Py_ssize_t i = 0; made && i < PyTuple_Size(arrays); i++) {
        PyArrayObject *like = array_at(arrays, i);
        npy_intp shape[NPY_MAXDIMS];
        for (int axis = 0; axis < PyArray_NDIM(like); axis++)
            shape[axis] = axis ? PyArray_DIM(like, axis) : count;
        PyArray_Descr *dtype = (PyArray_Descr *)Py_NewRef((PyObject *)PyArray_DESCR(like));
        PyObject *array = PyArray_Empty(PyArray_NDIM(like), shape, dtype, 0);
        if (!array || PyTuple_SetItem(made, i, array) < 0)
            Py_CLEAR(made);
    }
    return made;
}

void read_columns(PyObject *arrays, Column *columns)
{
    for (Py_ssize_t i = 0; i < PyTuple_Size(arrays); i++) {
        PyObject *item = PyTuple_GetItem(arrays, i);
        if (PyArray_Check(item)) {
            PyArrayObject *array = (PyArrayObject *)item;
            columns[i] =
                (Column){PyArray_DATA(array), PyArray_STRIDE(array, 0), PyArray_ITEMSIZE(array)};
            for (int axis = 1; axis < PyArray_NDIM(array); axis++)
                columns[i].row_bytes *= PyArray_DIM(array, axis);
        } else {
            int64_t row_bytes = PyLong_AsLongLong(PyTuple_GetItem(item, 1));
            columns[i] = (Column){PyLong_AsVoidPtr(PyTuple_GetItem(item, 0)), row_bytes, row_bytes};
        }
    }
}
