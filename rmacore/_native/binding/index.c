/* NumPy's basic indexing, on shapes and strides alone. */
#include "binding.h"

static bool append(Axes *axes, int64_t length, int64_t stride)
{
    if (axes->count == REGION_MAX_AXES)
        return false;
    axes->shape[axes->count] = length;
    axes->strides[axes->count++] = stride;
    return true;
}

static bool apply_slice(PyObject *slice, int64_t length, int64_t stride, Axes *result)
{
    Py_ssize_t start, stop, step;
    if (PySlice_Unpack(slice, &start, &stop, &step) < 0) {
        PyErr_Clear();
        return false;
    }
    Py_ssize_t count = PySlice_AdjustIndices(length, &start, &stop, step);
    if (count)
        result->offset += start * stride;
    return append(result, count, count > 1 ? step * stride : stride);
}

static bool apply_integer(PyObject *integer, int64_t length, int64_t stride, Axes *result)
{
    int overflow;
    long long position = PyLong_AsLongLongAndOverflow(integer, &overflow);
    if (overflow || position < -length || position >= length)
        return false;
    result->offset += (position < 0 ? position + length : position) * stride;
    return true;
}

static bool keep_axes(const Axes *axes, int *next, int end, Axes *result)
{
    for (; *next < end; ++*next)
        if (!append(result, axes->shape[*next], axes->strides[*next]))
            return false;
    return true;
}

bool index_axes(const Axes *axes, PyObject *index, Axes *result)
{
    enum { MAX_ITEMS = 2 * REGION_MAX_AXES + 1 };
    PyObject *items[MAX_ITEMS];
    bool is_tuple = PyTuple_CheckExact(index);
    Py_ssize_t count = is_tuple ? PyTuple_Size(index) : 1;
    if (count > MAX_ITEMS)
        return false;

    int named = 0, ellipses = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        items[i] = is_tuple ? PyTuple_GetItem(index, i) : index;
        if (PySlice_Check(items[i]) || PyLong_CheckExact(items[i]))
            named++;
        else if (items[i] == Py_Ellipsis)
            ellipses++;
        else if (items[i] != Py_None)
            return false;
    }
    if (named > axes->count || ellipses > 1)
        return false;

    int next = 0;
    result->count = 0;
    result->offset = axes->offset;
    for (Py_ssize_t i = 0; i < count; i++) {
        bool applied;
        if (items[i] == Py_None) {
            applied = append(result, 1, 0);
        } else if (items[i] == Py_Ellipsis) {
            applied = keep_axes(axes, &next, next + axes->count - named, result);
        } else {
            applied = (PySlice_Check(items[i]) ? apply_slice : apply_integer)(
                items[i], axes->shape[next], axes->strides[next], result);
            next++;
        }
        if (!applied)
            return false;
    }
    return keep_axes(axes, &next, axes->count, result);
}
