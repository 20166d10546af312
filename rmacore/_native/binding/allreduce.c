/* allreduce of a plain number or a small array: a rank's record, and the result in the merged one.
 * Whatever this declines goes the general way in rmacore/_team/allreduce.py. */
#include "binding.h"

#include <string.h>

#include "engine/record.h"
#include "engine/reduce.h"

/* Every rank folds whole records, so larger arrays are better shared out. */
#define MOST_BYTES (32 << 10)
/* The sum of such integers fits 64 bits in any team. */
#define SMALL_INTEGER (INT64_C(1) << 32)
/* The label of a number. An array's is a hash of its dtype and shape. */
#define NUMBER 1

/* The finishing steps of SplitMix64, which spread every bit over the whole word. */
static uint64_t mixed(uint64_t hash, int64_t number)
{
    hash += (uint64_t)number + UINT64_C(0x9E3779B97F4A7C15);
    hash = (hash ^ hash >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    hash = (hash ^ hash >> 27) * UINT64_C(0x94D049BB133111EB);
    return hash ^ hash >> 31;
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

static PyObject *array_record(RecordHead head, int64_t rank, PyArrayObject *array, int op)
{
    int type = element_type(array, op);
    if (type < 0 || PyArray_ISBYTESWAPPED(array) || PyArray_NBYTES(array) > MOST_BYTES)
        Py_RETURN_NONE;
    head.reduction = type * OP_COUNT + op;
    head.nbytes = (int32_t)PyArray_NBYTES(array);
    head.label = mixed(0, PyArray_ITEMSIZE(array));
    for (int i = 0; i < PyArray_NDIM(array); i++)
        head.label = mixed(head.label, PyArray_DIM(array, i));
    PyObject *adjacent = PyArray_IS_C_CONTIGUOUS(array) ? Py_NewRef((PyObject *)array)
                                                        : PyArray_NewCopy(array, NPY_CORDER);
    if (!adjacent)
        return NULL;
    PyObject *record = new_record(head, rank, PyArray_DATA((PyArrayObject *)adjacent));
    Py_DECREF(adjacent);
    return record;
}

static PyObject *number_record(RecordHead head, int64_t rank, PyObject *value, int op)
{
    PyTypeObject *type = Py_TYPE(value);
    head.label = NUMBER;
    head.nbytes = 8;
    if (type == &PyFloat_Type || type == &PyDoubleArrType_Type || type == &PyFloatArrType_Type) {
        double real = PyFloat_AsDouble(value);
        if (op == OP_SUM)
            real += 0.0; /* Python's sum starts from 0, so it never gives a negative zero. */
        head.reduction = TYPE_F64 * OP_COUNT + op;
        return new_record(head, rank, &real);
    }
    if (type == &PyLong_Type || type == &PyLongArrType_Type || type == &PyIntArrType_Type) {
        int overflow;
        int64_t whole = PyLong_AsLongLongAndOverflow(value, &overflow);
        head.reduction = TYPE_I64 * OP_COUNT + op;
        if (!overflow && -SMALL_INTEGER < whole && whole < SMALL_INTEGER)
            return new_record(head, rank, &whole);
    }
    Py_RETURN_NONE;
}

PyObject *allreduce_record(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    enum { BARE, RANK, VALUE, OP };
    (void)module, (void)count;
    RecordHead head = record_head(PyBytes_AsString(args[BARE]));
    int64_t rank = PyLong_AsLongLong(args[RANK]);
    int op = read_op(args[OP]);
    if (op == OP_NONE)
        Py_RETURN_NONE;
    if (PyArray_CheckExact(args[VALUE]))
        return array_record(head, rank, (PyArrayObject *)args[VALUE], op);
    return number_record(head, rank, args[VALUE], op);
}

PyObject *allreduce_result(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    enum { MERGED, VALUE };
    (void)module, (void)count;
    const char *merged = PyBytes_AsString(args[MERGED]);
    RecordHead head = record_head(merged);
    if (head.bits || !head.label)
        Py_RETURN_NONE;
    if (head.label == NUMBER) {
        union {
            double real;
            int64_t whole;
        } number;
        memcpy(&number, record_values(merged), sizeof number);
        return head.reduction / OP_COUNT == TYPE_F64 ? PyFloat_FromDouble(number.real)
                                                     : PyLong_FromLongLong(number.whole);
    }
    PyObject *made = PyArray_NewLikeArray((PyArrayObject *)args[VALUE], NPY_CORDER, NULL, 0);
    if (!made)
        return NULL;
    if (PyArray_NBYTES((PyArrayObject *)made) != head.nbytes) {
        Py_DECREF(made);
        return PyErr_Format(PyExc_RuntimeError, "another thread resized the array of an allreduce");
    }
    memcpy(PyArray_DATA((PyArrayObject *)made), record_values(merged), (size_t)head.nbytes);
    return made;
}
