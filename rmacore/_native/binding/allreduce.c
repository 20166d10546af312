/* allreduce of a plain number or a small array: a rank's record, and the result in the merged one.
 * Whatever this declines goes the general way in rmacore/_team/collectives/allreduce.py. */
#include "binding.h"
#include "reductions.h"

#include <string.h>

#include "engine/record.h"
#include "engine/reduce.h"

/* Every rank folds whole records, so larger arrays are better shared out. */
#define MOST_BYTES (32 << 10)
/* The sum of such integers fits 64 bits in any team. */
#define SMALL_INTEGER (INT64_C(1) << 32)
/* The labels of single values. An array's is a hash of its dtype and shape. */
enum { NUMBER = 1, TRUTH, MEAN };
#define OP_MEAN OP_COUNT

/* The finishing steps of SplitMix64, which spread every bit over the whole word. */
static uint64_t mixed(uint64_t hash, int64_t number)
{
    hash += (uint64_t)number + UINT64_C(0x9E3779B97F4A7C15);
    hash = (hash ^ hash >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    hash = (hash ^ hash >> 27) * UINT64_C(0x94D049BB133111EB);
    return hash ^ hash >> 31;
}

static int read_op_or_mean(PyObject *op)
{
    int number = read_op(op);
    bool is_mean =
        !number && PyUnicode_CheckExact(op) && !PyUnicode_CompareWithASCIIString(op, "mean");
    return is_mean ? OP_MEAN : number;
}

static bool fits(PyObject *out, PyArrayObject *array)
{
    PyArrayObject *target = (PyArrayObject *)out;
    return PyArray_CheckExact(out) && PyArray_ISCARRAY(target) &&
           PyArray_TYPE(target) == PyArray_TYPE(array) && PyArray_SAMESHAPE(target, array);
}

static PyObject *array_record(RecordHead head, int64_t rank, PyArrayObject *array, int op)
{
    head.reduction = op == OP_MEAN ? 0 : reduction_of(op, PyArray_DESCR(array));
    if (!head.reduction || PyArray_NBYTES(array) > MOST_BYTES)
        Py_RETURN_NONE;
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
        if (op == OP_MEAN)
            op = OP_SUM, head.label = MEAN;
        if (op == OP_SUM)
            real += 0.0; /* Python's sum starts from 0, so it never gives a negative zero. */
        head.reduction = TYPE_F64 * OP_COUNT + op;
        return is_bitwise(op) ? Py_NewRef(Py_None) : new_record(head, rank, &real);
    }
    /* A product of Python's integers may have any size. */
    if (op == OP_PROD || op == OP_MEAN)
        Py_RETURN_NONE;
    head.reduction = TYPE_I64 * OP_COUNT + op;
    if (type == &PyBool_Type || type == &PyBoolArrType_Type) {
        int64_t truth = PyObject_IsTrue(value);
        head.label = op == OP_SUM ? NUMBER : TRUTH;
        return new_record(head, rank, &truth);
    }
    if (type == &PyLong_Type || type == &PyLongArrType_Type || type == &PyIntArrType_Type) {
        int overflow;
        int64_t whole = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (!overflow && (op != OP_SUM || (-SMALL_INTEGER < whole && whole < SMALL_INTEGER)))
            return new_record(head, rank, &whole);
    }
    Py_RETURN_NONE;
}

PyObject *record_of_value(PyObject *bare, int64_t rank, PyObject *value, PyObject *op,
                          PyObject *out)
{
    RecordHead head = record_head(PyBytes_AsString(bare));
    int number = read_op(op);
    if (number == OP_NONE)
        Py_RETURN_NONE;
    if (!PyArray_CheckExact(value))
        return out == Py_None ? number_record(head, rank, value, number) : Py_NewRef(Py_None);
    if (out != Py_None && !fits(out, (PyArrayObject *)value))
        Py_RETURN_NONE;
    return array_record(head, rank, (PyArrayObject *)value, number);
}

static PyObject *reduced_number(RecordHead head, const char *data, int64_t size)
{
    union {
        double real;
        int64_t whole;
    } number;
    memcpy(&number, data, sizeof number);
    if (head.reduction / OP_COUNT == TYPE_F64)
        return PyFloat_FromDouble(head.label == MEAN ? number.real / (double)size : number.real);
    return head.label == TRUTH ? PyBool_FromLong(number.whole) : PyLong_FromLongLong(number.whole);
}

PyObject *reduced_value(PyObject *merged, PyObject *value, PyObject *out, int64_t size)
{
    const char *record = PyBytes_AsString(merged);
    RecordHead head = record_head(record);
    if (head.bits)
        Py_RETURN_NONE;
    if (!PyArray_CheckExact(value))
        return reduced_number(head, record_values(record), size);
    PyObject *result = out != Py_None
                           ? Py_NewRef(out)
                           : PyArray_NewLikeArray((PyArrayObject *)value, NPY_CORDER, NULL, 0);
    if (!result)
        return NULL;
    if (PyArray_NBYTES((PyArrayObject *)result) != head.nbytes) {
        Py_DECREF(result);
        return PyErr_Format(PyExc_RuntimeError, "another thread resized the array of an allreduce");
    }
    memcpy(PyArray_DATA((PyArrayObject *)result), record_values(record), (size_t)head.nbytes);
    return result;
}

PyObject *allreduce_record(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    enum { BARE, RANK, VALUE, OP, OUT };
    (void)module, (void)count;
    int64_t rank = PyLong_AsLongLong(args[RANK]);
    return record_of_value(args[BARE], rank, args[VALUE], args[OP], args[OUT]);
}

PyObject *allreduce_result(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    enum { MERGED, VALUE, OUT, SIZE };
    (void)module, (void)count;
    return reduced_value(args[MERGED], args[VALUE], args[OUT], PyLong_AsLongLong(args[SIZE]));
}
