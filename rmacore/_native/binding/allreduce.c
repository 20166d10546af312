/* allreduce of a plain number or a small array: a rank's entry, and the fold of all entries.
 * Whatever this declines goes the general way in rmacore/_team/allreduce.py. */
#include "binding.h"

#include <string.h>

#include "engine/reduce.h"

/* Every rank folds every entry, so larger arrays are better shared out. */
#define MOST_BYTES (32 << 10)
/* The sum of such integers fits 64 bits in any team. */
#define SMALL_INTEGER (INT64_C(1) << 32)
#define NUMBER (-1)

/* An entry is the call's head, this up to its last axis, and the data. It has no padding. */
typedef struct {
    int16_t reduction, itemsize, axes, unused;
    int64_t shape[REGION_MAX_AXES];
} Label;

static size_t label_bytes(const Label *label)
{
    return offsetof(Label, shape) + (label->axes > 0 ? (size_t)label->axes * sizeof(int64_t) : 0);
}

static int read_op(PyObject *op)
{
    static const char *const names[] = {[OP_SUM] = "sum", [OP_MIN] = "min", [OP_MAX] = "max"};
    for (int number = OP_SUM; PyUnicode_CheckExact(op) && number <= OP_MAX; number++)
        if (!PyUnicode_CompareWithASCIIString(op, names[number]))
            return number;
    return OP_NONE;
}

/* The engine's type of an array's elements, or -1. */
static int element_type(PyArrayObject *array, int op)
{
    int number = PyArray_TYPE(array), size = (int)PyArray_ITEMSIZE(array);
    if (PyTypeNum_ISINTEGER(number))
        return (PyTypeNum_ISSIGNED(number) ? TYPE_I8 : TYPE_U8) + __builtin_ctz((unsigned)size);
    if (PyTypeNum_ISCOMPLEX(number) && op == OP_SUM)
        size /= 2;
    else if (!PyTypeNum_ISFLOAT(number))
        return -1;
    return size == 2 ? TYPE_F16 : size == 4 ? TYPE_F32 : size == 8 ? TYPE_F64 : TYPE_LONG_DOUBLE;
}

static PyObject *make_entry(PyObject *head, const Label *label, const void *data, size_t nbytes)
{
    size_t first = (size_t)PyBytes_Size(head), second = label_bytes(label);
    PyObject *entry = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(first + second + nbytes));
    if (entry) {
        char *bytes = PyBytes_AsString(entry);
        memcpy(bytes, PyBytes_AsString(head), first);
        memcpy(bytes + first, label, second);
        memcpy(bytes + first + second, data, nbytes);
    }
    return entry;
}

static PyObject *array_entry(PyObject *head, PyArrayObject *array, int op)
{
    int type = element_type(array, op), axes = PyArray_NDIM(array);
    if (type < 0 || PyArray_ISBYTESWAPPED(array) || axes > REGION_MAX_AXES ||
        PyArray_NBYTES(array) > MOST_BYTES)
        return Py_NewRef(head);
    Label label = {(int16_t)(type * OP_COUNT + op), (int16_t)PyArray_ITEMSIZE(array), (int16_t)axes};
    for (int i = 0; i < axes; i++)
        label.shape[i] = PyArray_DIM(array, i);
    PyObject *adjacent = PyArray_IS_C_CONTIGUOUS(array) ? Py_NewRef((PyObject *)array)
                                                        : PyArray_NewCopy(array, NPY_CORDER);
    if (!adjacent)
        return NULL;
    const void *data = PyArray_DATA((PyArrayObject *)adjacent);
    PyObject *entry = make_entry(head, &label, data, (size_t)PyArray_NBYTES(array));
    Py_DECREF(adjacent);
    return entry;
}

static PyObject *number_entry(PyObject *head, PyObject *value, int op)
{
    PyTypeObject *type = Py_TYPE(value);
    if (type == &PyFloat_Type || type == &PyDoubleArrType_Type || type == &PyFloatArrType_Type) {
        double real = PyFloat_AsDouble(value);
        if (op == OP_SUM)
            real += 0.0; /* Python's sum starts from 0, so it never gives a negative zero. */
        Label label = {(int16_t)(TYPE_F64 * OP_COUNT + op), sizeof real, NUMBER};
        return make_entry(head, &label, &real, sizeof real);
    }
    if (type == &PyLong_Type || type == &PyLongArrType_Type || type == &PyIntArrType_Type) {
        int overflow;
        int64_t whole = PyLong_AsLongLongAndOverflow(value, &overflow);
        Label label = {(int16_t)(TYPE_I64 * OP_COUNT + op), sizeof whole, NUMBER};
        if (!overflow && -SMALL_INTEGER < whole && whole < SMALL_INTEGER)
            return make_entry(head, &label, &whole, sizeof whole);
    }
    return Py_NewRef(head);
}

PyObject *allreduce_entry(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    enum { HEAD, VALUE, OP };
    (void)module, (void)count;
    int op = read_op(args[OP]);
    if (op == OP_NONE)
        return Py_NewRef(args[HEAD]);
    if (PyArray_CheckExact(args[VALUE]))
        return array_entry(args[HEAD], (PyArrayObject *)args[VALUE], op);
    return number_entry(args[HEAD], args[VALUE], op);
}

/* Folds what follows the first `skip` bytes. False unless all entries have those bytes and their
 * length in common with `own`, or on an error. */
static bool fold_all(char *result, PyObject *entries, PyObject *own, size_t skip, int reduction)
{
    Py_ssize_t size = PySequence_Size(entries), length = PyBytes_Size(own);
    bool alike = size > 0;
    for (Py_ssize_t rank = 0; alike && rank < size; rank++) {
        Py_buffer entry;
        PyObject *item = PySequence_GetItem(entries, rank);
        alike = item && PyObject_GetBuffer(item, &entry, PyBUF_SIMPLE) == 0;
        Py_XDECREF(item);
        if (!alike)
            break;
        alike = entry.len == length && !memcmp(entry.buf, PyBytes_AsString(own), skip);
        if (alike && rank)
            fold_run(result, (char *)entry.buf + skip, length - (int64_t)skip, reduction);
        else if (alike)
            memcpy(result, (char *)entry.buf + skip, (size_t)length - skip);
        PyBuffer_Release(&entry);
    }
    return alike;
}

PyObject *allreduce_result(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    enum { HEAD, OWN, ENTRIES, VALUE };
    (void)module, (void)count;
    if (args[OWN] == args[HEAD])
        Py_RETURN_NONE;
    Label label;
    size_t head = (size_t)PyBytes_Size(args[HEAD]);
    memcpy(&label, PyBytes_AsString(args[OWN]) + head, offsetof(Label, shape));
    size_t skip = head + label_bytes(&label);

    if (label.axes == NUMBER) {
        union {
            double real;
            int64_t whole;
        } number;
        if (fold_all((char *)&number, args[ENTRIES], args[OWN], skip, label.reduction))
            return label.reduction / OP_COUNT == TYPE_F64 ? PyFloat_FromDouble(number.real)
                                                          : PyLong_FromLongLong(number.whole);
    } else {
        PyObject *made = PyArray_NewLikeArray((PyArrayObject *)args[VALUE], NPY_CORDER, NULL, 0);
        PyArrayObject *array = (PyArrayObject *)made;
        /* Another thread may have resized the value meanwhile. */
        if (made && (Py_ssize_t)skip + PyArray_NBYTES(array) == PyBytes_Size(args[OWN]) &&
            fold_all(PyArray_DATA(array), args[ENTRIES], args[OWN], skip, label.reduction))
            return made;
        Py_XDECREF(made);
    }
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}
