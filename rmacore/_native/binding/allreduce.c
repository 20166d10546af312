/* allreduce of a plain number or a small array: a rank's record, and the result in the merged one.
 * Whatever this declines goes the general way in rmacore/_team/collectives/allreduce.py. */
#include "reductions.h"
#include "rounds.h"

#include <string.h>

#include "engine/kernels.h"
#include "engine/reduce.h"

/* Every rank folds whole records, so larger arrays are better shared out. Mapped ranks fold them
 * where they lie, and so go on for as long as all the records together stay in a core's cache. */
#define MOST_BYTES (32 << 10)
#define MOST_MAPPED_BYTES (256 << 10)
/* What is folded at a time, in the first cache. */
#define BLOCK_BYTES (8 << 10)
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

/* What a rank brings. The head has no label if the value does not ride in a record. */
typedef struct {
    RecordHead head;
    PyArrayObject *array;
    union {
        double real;
        int64_t whole;
    } number;
} Operand;

static void read_array(Operand *operand, PyArrayObject *array, int op, int64_t most)
{
    RecordHead *head = &operand->head;
    head->reduction = op == OP_MEAN ? 0 : reduction_of(op, PyArray_DESCR(array));
    if (!head->reduction || PyArray_NBYTES(array) > most)
        return;
    head->nbytes = (int32_t)PyArray_NBYTES(array);
    head->label = mixed(0, PyArray_ITEMSIZE(array));
    for (int i = 0; i < PyArray_NDIM(array); i++)
        head->label = mixed(head->label, PyArray_DIM(array, i));
    operand->array = (PyArrayObject *)(PyArray_IS_C_CONTIGUOUS(array)
                                           ? Py_NewRef((PyObject *)array)
                                           : PyArray_NewCopy(array, NPY_CORDER));
}

static void read_number(Operand *operand, PyObject *value, int op)
{
    PyTypeObject *type = Py_TYPE(value);
    RecordHead *head = &operand->head;
    head->nbytes = sizeof operand->number;
    if (type == &PyFloat_Type || type == &PyDoubleArrType_Type || type == &PyFloatArrType_Type) {
        head->label = op == OP_MEAN ? MEAN : is_bitwise(op) ? 0 : NUMBER;
        op = op == OP_MEAN ? OP_SUM : op;
        head->reduction = TYPE_F64 * OP_COUNT + op;
        /* Python's sum starts from 0, so it never gives a negative zero. */
        operand->number.real = PyFloat_AsDouble(value) + (op == OP_SUM ? 0.0 : -0.0);
        return;
    }
    /* A product of Python's integers may have any size. */
    if (op == OP_PROD || op == OP_MEAN)
        return;
    head->reduction = TYPE_I64 * OP_COUNT + op;
    if (type == &PyBool_Type || type == &PyBoolArrType_Type) {
        operand->number.whole = PyObject_IsTrue(value);
        head->label = op == OP_SUM ? NUMBER : TRUTH;
    } else if (type == &PyLong_Type || type == &PyLongArrType_Type || type == &PyIntArrType_Type) {
        int overflow;
        int64_t whole = operand->number.whole = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (!overflow && (op != OP_SUM || (-SMALL_INTEGER < whole && whole < SMALL_INTEGER)))
            head->label = NUMBER;
    }
}

/* False on an error. Otherwise the caller releases `array`. */
static bool read_operand(Operand *operand, PyObject *bare, PyObject *const *args, int64_t most)
{
    enum { VALUE, OP, OUT };
    *operand = (Operand){.head = record_head(PyBytes_AsString(bare))};
    int op = read_op_or_mean(args[OP]);
    if (op == OP_NONE)
        return true;
    if (!PyArray_CheckExact(args[VALUE])) {
        if (args[OUT] == Py_None)
            read_number(operand, args[VALUE], op);
        return true;
    }
    if (args[OUT] == Py_None || fits(args[OUT], (PyArrayObject *)args[VALUE]))
        read_array(operand, (PyArrayObject *)args[VALUE], op, most);
    return operand->array || !operand->head.label;
}

static const void *data_of(const Operand *operand)
{
    return operand->array ? PyArray_DATA(operand->array) : (const void *)&operand->number;
}

/* Folds the values of these records from left to right. */
static void fold_values(char *result, RecordHead head, const char *const *records, int64_t count)
{
    int64_t skip = record_values(records[0]) - records[0];
    for (int64_t done = 0; done < head.nbytes; done += BLOCK_BYTES) {
        int64_t length = min64(head.nbytes - done, BLOCK_BYTES);
        copy_run(result + done, records[0] + skip + done, length, false);
        for (int64_t i = 1; i < count; i++)
            fold_run(result + done, records[i] + skip + done, length, head.reduction);
    }
}

/* The result from the merged record, or from each rank's. `out` is the caller's, or None. */
static PyObject *reduced_value(const char *const *records, int64_t count, PyObject *value,
                               PyObject *out, int64_t size)
{
    RecordHead head = record_head(records[0]);
    if (!PyArray_CheckExact(value)) {
        Operand total;
        fold_values((char *)&total.number, head, records, count);
        if (head.reduction / OP_COUNT == TYPE_F64)
            return PyFloat_FromDouble(total.number.real / (head.label == MEAN ? (double)size : 1));
        return head.label == TRUTH ? PyBool_FromLong(total.number.whole)
                                   : PyLong_FromLongLong(total.number.whole);
    }
    PyObject *result = out != Py_None
                           ? Py_NewRef(out)
                           : PyArray_NewLikeArray((PyArrayObject *)value, NPY_CORDER, NULL, 0);
    if (!result)
        return NULL;
    if (PyArray_NBYTES((PyArrayObject *)result) != head.nbytes) {
        Py_DECREF(result);
        return PyErr_Format(PyExc_RuntimeError, "another thread resized the array of an allreduce");
    }
    fold_values(PyArray_DATA((PyArrayObject *)result), head, records, count);
    return result;
}

/* Every rank has posted a record with the same head. */
static PyObject *reduced_from_posts(const Mailboxes *all, PyObject *value, PyObject *out)
{
    const char *records[FOLD_WIDTH];
    if (all->size <= FOLD_WIDTH) {
        for (int64_t rank = 0; rank < all->size; rank++)
            records[rank] = posted_record(all, rank);
        return reduced_value(records, all->size, value, out, all->size);
    }
    PyObject *merged = merged_posts(all);
    if (!merged)
        return NULL;
    records[0] = PyBytes_AsString(merged);
    PyObject *result = reduced_value(records, 1, value, out, all->size);
    Py_DECREF(merged);
    return result;
}

/* `merged` may be NULL. */
static PyObject *allreduce_in_python(PyObject *team, PyObject *const *args, PyObject *merged)
{
    static PyObject *name;
    if (!name && !(name = PyUnicode_InternFromString("_allreduce")))
        return NULL;
    return PyObject_CallMethodObjArgs(team, name, args[0], args[1], args[2], merged, NULL);
}

PyObject *allreduce_natively(CallsBase *self, PyObject *team, PyObject *const *args)
{
    enum { VALUE, OP, OUT };
    Operand own = {0};
    if (self->mailboxes) {
        int64_t size = self->mailboxes->all.size, most = MOST_MAPPED_BYTES / (size < 2 ? 2 : size);
        most = most < MOST_BYTES || self->messenger ? MOST_BYTES : most;
        /* Before the call begins, since copying a strided array may let another thread run. */
        if (!read_operand(&own, self->allreduce_record, args + VALUE, most))
            return NULL;
    }
    PyObject *result = NULL, *merged = NULL;
    if (own.head.label && begin_call(self)) {
        Mailboxes *all = &self->mailboxes->all;
        const Messenger *cluster = self->messenger ? &self->messenger->messenger : NULL;
        int64_t length =
            record_write(next_post(all), own.head, cluster ? cluster->rank : all->rank, data_of(&own));
        if (cluster) {
            merged = merged_across_nodes(self, length);
            const char *record = merged ? PyBytes_AsString(merged) : NULL;
            if (record && !record_head(record).bits) {
                result = reduced_value(&record, 1, args[VALUE], args[OUT], cluster->size);
                Py_CLEAR(merged);
            }
        } else if (meet(self, length)) {
            if (heads_are_alike(all))
                result = reduced_from_posts(all, args[VALUE], args[OUT]);
            else
                merged = merged_posts(all);
        }
        if (merged)
            result = allreduce_in_python(team, args, merged);
        end_call(self);
    } else {
        result = allreduce_in_python(team, args, NULL);
    }
    Py_XDECREF(merged);
    Py_XDECREF((PyObject *)own.array);
    return result;
}

PyObject *allreduce_record(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    enum { BARE, RANK, VALUE, OP, OUT };
    (void)module, (void)count;
    Operand own;
    if (!read_operand(&own, args[BARE], args + VALUE, MOST_BYTES))
        return NULL;
    if (!own.head.label)
        Py_RETURN_NONE;
    PyObject *record = new_record(own.head, PyLong_AsLongLong(args[RANK]), data_of(&own));
    Py_XDECREF((PyObject *)own.array);
    return record;
}

PyObject *allreduce_result(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    enum { MERGED, VALUE, OUT, SIZE };
    (void)module, (void)count;
    const char *merged = PyBytes_AsString(args[MERGED]);
    if (record_head(merged).bits)
        Py_RETURN_NONE;
    return reduced_value(&merged, 1, args[VALUE], args[OUT], PyLong_AsLongLong(args[SIZE]));
}
