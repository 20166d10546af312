/* Schedule.run, start and wait, each in one call while nothing is unusual. */
#include "binding.h"

/* rmacore/_team/schedules.py has the same states. */
enum { IDLE, STARTED, BUSY, UNFINISHED, INTERRUPTED };

typedef struct {
    PyObject_HEAD
    PyObject *program; /* NULL or None unless all that Python would check is known to be in order */
    int state;
    long long runs;
    double timeout;
} ScheduleBase;

static bool is_plain(const ScheduleBase *self, int state, Py_ssize_t count, PyObject *keywords)
{
    return !count && !keywords && self->program && self->program != Py_None && self->state == state;
}

/* A signal's exception must not come once the call has returned, as it could then be repeated. */
static bool check_signals(PyObject *self, const char *recover)
{
    if (!PyErr_CheckSignals())
        return true;
    tell_of_error(self, recover);
    return false;
}

static PyObject *finish(ScheduleBase *self, bool begins, int if_expired)
{
    PyObject *program = Py_NewRef(self->program);
    self->state = BUSY;
    self->runs += begins;
    /* Another thread may close the schedule meanwhile. */
    bool is_done = run_for_one_slice(program, self->timeout, begins) && self->program == program;
    Py_DECREF(program);
    self->state = INTERRUPTED;
    if (begins ? !check_signals((PyObject *)self, "_recover") : PyErr_CheckSignals())
        return NULL;
    if (!is_done)
        return PyObject_CallMethod((PyObject *)self, "_finish", "dOi", self->timeout, Py_None,
                                   if_expired);
    self->state = IDLE;
    Py_RETURN_NONE;
}

static PyObject *schedule_run(PyObject *self, PyObject *const *args, Py_ssize_t count,
                              PyObject *keywords)
{
    return is_plain((ScheduleBase *)self, IDLE, count, keywords)
               ? finish((ScheduleBase *)self, true, UNFINISHED)
               : fall_back(self, "_run_once", args, count, keywords);
}

static PyObject *schedule_wait(PyObject *self, PyObject *const *args, Py_ssize_t count,
                               PyObject *keywords)
{
    return is_plain((ScheduleBase *)self, STARTED, count, keywords)
               ? finish((ScheduleBase *)self, false, STARTED)
               : fall_back(self, "_wait", args, count, keywords);
}

static PyObject *schedule_start(PyObject *object, PyObject *const *args, Py_ssize_t count,
                                PyObject *keywords)
{
    ScheduleBase *self = (ScheduleBase *)object;
    if (!is_plain(self, IDLE, count, keywords))
        return fall_back(object, "_start", args, count, keywords);
    PyObject *program = Py_NewRef(self->program);
    self->state = BUSY;
    self->runs++;
    start_program(program);
    Py_DECREF(program);
    self->state = STARTED;
    return check_signals(object, "_break") ? Py_NewRef(Py_None) : NULL;
}

static void schedule_dealloc(PyObject *self)
{
    Py_XDECREF(((ScheduleBase *)self)->program);
    free_instance(self);
}

PyDoc_STRVAR(
    schedule_run_doc,
    "run($self, /, *, timeout=None, stream=None)\n--\n\n"
    "``start`` and ``wait`` in one call. After a ``WaitTimeout``, either resumes the run.");

PyDoc_STRVAR(
    schedule_start_doc,
    "start($self, /, *, stream=None)\n--\n\n"
    "Says that this rank's sources are ready and its targets may be overwritten.\n\n"
    "It does not wait for a peer. Leave both alone until ``wait`` returns. Raises ``RmaError``,\n"
    "on this rank alone, if a tensor's memory has moved or been freed: see ``bind``.");

PyDoc_STRVAR(schedule_wait_doc,
             "wait($self, /, *, timeout=None, stream=None)\n--\n\n"
             "Returns when this rank's targets are filled and its sources may be reused.\n\n"
             "Raises ``WaitTimeout``, after which it may be tried again, or ``PeerError``.");

#define CALL(name)                                                                                 \
    {#name, AS_METHOD(schedule_##name), METH_FASTCALL | METH_KEYWORDS, schedule_##name##_doc}

static PyMethodDef methods[] = {CALL(run), CALL(start), CALL(wait), {0}};

static PyMemberDef members[] = {
    {"_program", T_OBJECT, offsetof(ScheduleBase, program), 0, NULL},
    {"_state", T_INT, offsetof(ScheduleBase, state), 0, NULL},
    {"_runs", T_LONGLONG, offsetof(ScheduleBase, runs), 0, NULL},
    {"_default_timeout", T_DOUBLE, offsetof(ScheduleBase, timeout), 0, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, schedule_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {0},
};

PyType_Spec schedule_spec = {"rmacore._native._core.ScheduleBase", sizeof(ScheduleBase), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
