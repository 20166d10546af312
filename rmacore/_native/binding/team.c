/* The base of rmacore's Team: the two collective calls for which a Python frame would count. */
#include "rounds.h"

typedef struct {
    PyObject_HEAD
    CallsBase *calls; /* its group, which it keeps alive */
} TeamBase;

PyObject *team_allreduce_names[3];

/* An exception on this rank alone, even a signal's as the call ends, must break the team. */
static PyObject *in_step(CallsBase *calls, PyObject *result)
{
    if (result && !PyErr_CheckSignals())
        return result;
    Py_XDECREF(result);
    tell_of_error((PyObject *)calls, "note_failure");
    return NULL;
}

static PyObject *team_barrier(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    CallsBase *calls = ((TeamBase *)self)->calls;
    return calls ? in_step(calls, barrier_natively(calls)) : PyObject_GetAttrString(self, "_group");
}

static PyObject *team_allreduce(PyObject *self, PyObject *const *args, Py_ssize_t count,
                                PyObject *keywords)
{
    enum { VALUE, OP, OUT, TOTAL };
    static PyObject *sum;
    if (!sum && !(sum = PyUnicode_InternFromString("sum")))
        return NULL;
    CallsBase *calls = ((TeamBase *)self)->calls;
    PyObject *given[TOTAL] = {NULL, sum, Py_None};
    if (!calls || !parse_arguments(args, count, keywords, team_allreduce_names, 2, TOTAL, given) ||
        !given[VALUE])
        return fall_back(self, "_allreduce_by_position", args, count, keywords);
    return in_step(calls, allreduce_natively(calls, self, given));
}

PyDoc_STRVAR(team_barrier_doc, "barrier($self, /)\n--\n\n"
                               "Collective. Flushes, then waits until every rank has done so.");

PyDoc_STRVAR(
    team_allreduce_doc,
    "allreduce($self, /, value, op='sum', *, out=None)\n--\n\n"
    "Collective. Reduces arrays, or numbers promoted as Python does, in rank order.\n\n"
    "Every rank gets the same bits. Arrays must agree in shape and dtype (``MismatchError``).\n"
    "``out`` may be ``value``, and is returned.");

static PyMethodDef methods[] = {
    {"barrier", team_barrier, METH_NOARGS, team_barrier_doc},
    {"allreduce", AS_METHOD(team_allreduce), METH_FASTCALL | METH_KEYWORDS, team_allreduce_doc},
    {0},
};

static PyMemberDef members[] = {
    {"_group_address", T_LONGLONG, offsetof(TeamBase, calls), 0, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_methods, methods}, {Py_tp_members, members}, {0}};

PyType_Spec team_spec = {"rmacore._native._core.TeamBase", sizeof(TeamBase), 0,
                         Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
