/* rmacore._native._slots: slots.h for Python. _slots.pyi has the types of the arrays. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "slots.h"

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define LENGTH(buffer, type) ((buffer).len / (Py_ssize_t)sizeof(type))

static slot_list list_of(Py_buffer buffer)
{
    return (slot_list){buffer.buf, LENGTH(buffer, slot_t)};
}

static void *unless_empty(Py_buffer buffer)
{
    return buffer.len ? buffer.buf : NULL;
}

/* Releases the arguments, and turns an outcome into None, a number or an exception. */
static PyObject *finish(int64_t outcome, Py_buffer *buffers, size_t count)
{
    for (size_t i = 0; i < count; i++)
        PyBuffer_Release(&buffers[i]);
    if (outcome == SLOTS_NO_MEMORY)
        return PyErr_NoMemory();
    if (outcome == SLOTS_INCONSISTENT)
        return PyErr_Format(PyExc_ValueError, "the tables of a block plan contradict each other");
    return outcome == SLOTS_NONE ? Py_NewRef(Py_None) : PyLong_FromLongLong(outcome);
}

static PyObject *count(PyObject *Py_UNUSED(module), PyObject *args)
{
    enum { RANKS, COUNTS };
    Py_buffer arg[2];
    if (!PyArg_ParseTuple(args, "y*w*", &arg[RANKS], &arg[COUNTS]))
        return NULL;
    int64_t outcome;
    Py_BEGIN_ALLOW_THREADS
    outcome = slots_count(arg[RANKS].buf, LENGTH(arg[RANKS], int64_t), arg[COUNTS].buf,
                          LENGTH(arg[COUNTS], int64_t));
    Py_END_ALLOW_THREADS
    return finish(outcome, arg, COUNT_OF(arg));
}

static PyObject *group(PyObject *Py_UNUSED(module), PyObject *args)
{
    enum { RANKS, INDICES, STARTS, SLOTS, FINALS };
    Py_buffer arg[5];
    if (!PyArg_ParseTuple(args, "y*y*w*w*w*", &arg[RANKS], &arg[INDICES], &arg[STARTS],
                          &arg[SLOTS], &arg[FINALS]))
        return NULL;
    int64_t outcome;
    Py_BEGIN_ALLOW_THREADS
    outcome = slots_group(arg[RANKS].buf, unless_empty(arg[INDICES]), LENGTH(arg[RANKS], int64_t),
                          arg[STARTS].buf, LENGTH(arg[STARTS], int64_t), list_of(arg[SLOTS]),
                          arg[FINALS].buf);
    Py_END_ALLOW_THREADS
    return finish(outcome, arg, COUNT_OF(arg));
}

static PyObject *claim(PyObject *Py_UNUSED(module), PyObject *args)
{
    enum { ORIGIN, FINALS, SOURCES };
    Py_buffer arg[3];
    if (!PyArg_ParseTuple(args, "w*y*y*", &arg[ORIGIN], &arg[FINALS], &arg[SOURCES]))
        return NULL;
    int64_t outcome;
    Py_BEGIN_ALLOW_THREADS
    outcome = slots_claim(list_of(arg[ORIGIN]), list_of(arg[FINALS]), unless_empty(arg[SOURCES]));
    Py_END_ALLOW_THREADS
    return finish(outcome, arg, COUNT_OF(arg));
}

static PyObject *land(PyObject *Py_UNUSED(module), PyObject *args)
{
    enum { ORIGIN, LIVE, LEAVING, FINALS, ROUNDS, LANDING };
    Py_buffer arg[6];
    int leave_first;
    if (!PyArg_ParseTuple(args, "w*y*y*y*y*pw*", &arg[ORIGIN], &arg[LIVE], &arg[LEAVING],
                          &arg[FINALS], &arg[ROUNDS], &leave_first, &arg[LANDING]))
        return NULL;
    int64_t outcome;
    Py_BEGIN_ALLOW_THREADS
    outcome = slots_land(list_of(arg[ORIGIN]), list_of(arg[LIVE]), list_of(arg[LEAVING]),
                         list_of(arg[FINALS]), arg[ROUNDS].buf, LENGTH(arg[ROUNDS], slot_rounds),
                         leave_first, arg[LANDING].buf);
    Py_END_ALLOW_THREADS
    return finish(outcome, arg, COUNT_OF(arg));
}

static PyObject *in_order(PyObject *Py_UNUSED(module), PyObject *args)
{
    enum { ORIGIN, SOURCES, TARGETS };
    Py_buffer arg[3];
    if (!PyArg_ParseTuple(args, "y*w*w*", &arg[ORIGIN], &arg[SOURCES], &arg[TARGETS]))
        return NULL;
    int64_t outcome;
    Py_BEGIN_ALLOW_THREADS
    outcome = slots_in_order(list_of(arg[ORIGIN]), arg[SOURCES].buf, arg[TARGETS].buf);
    Py_END_ALLOW_THREADS
    return finish(outcome, arg, COUNT_OF(arg));
}

static PyObject *chain(PyObject *Py_UNUSED(module), PyObject *args)
{
    enum { ORIGIN, CHAIN, ENDS };
    Py_buffer arg[3];
    if (!PyArg_ParseTuple(args, "w*w*w*", &arg[ORIGIN], &arg[CHAIN], &arg[ENDS]))
        return NULL;
    slot_list slots = list_of(arg[CHAIN]), ends = list_of(arg[ENDS]);
    int64_t outcome;
    Py_BEGIN_ALLOW_THREADS
    outcome = slots_chain(list_of(arg[ORIGIN]), &slots, &ends);
    Py_END_ALLOW_THREADS
    PyObject *none = finish(outcome, arg, COUNT_OF(arg));
    if (!none)
        return NULL;
    Py_DECREF(none);
    return Py_BuildValue("LL", (long long)slots.length, (long long)ends.length);
}

static PyMethodDef methods[] = {
    {"count", count, METH_VARARGS, NULL},
    {"group", group, METH_VARARGS, NULL},
    {"claim", claim, METH_VARARGS, NULL},
    {"land", land, METH_VARARGS, NULL},
    {"in_order", in_order, METH_VARARGS, NULL},
    {"chain", chain, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "rmacore._native._slots",
    .m_doc = "The per-block work of planning an in-place redistribution.",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__slots(void)
{
    return PyModuleDef_Init(&definition);
}
