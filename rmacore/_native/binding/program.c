/* A native schedule, made from a table of steps. One thread at a time calls its methods. */
#include "messenger.h"

/* start() leaves what takes longer than this to the wait. */
#define EAGER_SECONDS 0.01

typedef struct {
    PyObject_HEAD
    Program program;
    PyObject *table, *referenced;
    bool is_short; /* its work takes less time than letting go of the GIL would */
} ProgramObject;

_Static_assert(sizeof(Step) == 16 * sizeof(int64_t), "a Step is a row of the table");

static Program *program_of(PyObject *self) { return &((ProgramObject *)self)->program; }

static const Step *first_step(PyObject *self)
{
    return PyArray_DATA((PyArrayObject *)((ProgramObject *)self)->table);
}

static bool is_short(const Step *first, const Step *end)
{
    int64_t nbytes = 0;
    for (const Step *step = first; step < end; step++) {
        if (step->kind != STEP_AWAIT && step->kind != STEP_COPY && step->kind != STEP_ALTERNATE)
            return false;
        nbytes += step->transfer.nbytes;
    }
    return nbytes < GIL_BYTES;
}

static PyObject *program_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    PyObject *table, *lane_ends, *referenced;
    long long bell, messenger = 0, piece_bytes = 0;
    int sends_on_request = false;
    if (!PyArg_ParseTuple(args, "O!O!LO|LLp", &PyArray_Type, &table, &PyList_Type, &lane_ends,
                          &bell, &referenced, &messenger, &piece_bytes, &sends_on_request))
        return NULL;
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    ((ProgramObject *)self)->table = Py_NewRef(table);
    ((ProgramObject *)self)->referenced = Py_NewRef(referenced);

    Program *program = program_of(self);
    atomic_flag_clear(&program->busy);
    program->bell = AS_POINTER(bell);
    program->messenger = messenger ? &((MessengerBase *)AS_POINTER(messenger))->messenger : NULL;
    program->piece_bytes = piece_bytes;
    program->sends_on_request = sends_on_request;
    program->lane_count = PyList_Size(lane_ends);
    program->lanes = PyMem_Calloc((size_t)program->lane_count + 1, sizeof(Lane));
    if (!program->lanes) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    const Step *first = first_step(self);
    for (int64_t i = 0; i < program->lane_count; i++) {
        const Step *end = first_step(self) + PyLong_AsLongLong(PyList_GetItem(lane_ends, i));
        program->lanes[i] = (Lane){first, end, end, 0, 0, 0};
        first = end;
    }
    ((ProgramObject *)self)->is_short = !messenger && is_short(first_step(self), first);
    return self;
}

static void program_dealloc(PyObject *self)
{
    unlist_program(program_of(self));
    PyMem_Free(program_of(self)->lanes);
    Py_DECREF(((ProgramObject *)self)->table);
    Py_DECREF(((ProgramObject *)self)->referenced);
    free_instance(self);
}

void start_program(PyObject *self)
{
    PyThreadState *saved = ((ProgramObject *)self)->is_short ? NULL : PyEval_SaveThread();
    program_begin(program_of(self));
    serve_eagerly(program_of(self), EAGER_SECONDS);
    if (saved)
        PyEval_RestoreThread(saved);
}

bool run_for_one_slice(PyObject *self, double seconds, bool begins)
{
    seconds = one_slice(seconds);
    if (((ProgramObject *)self)->is_short && seconds > 0) {
        if (begins)
            program_begin(program_of(self));
        if (wait_briefly_for_program(program_of(self)))
            return true;
        begins = false;
    }
    bool done;
    Py_BEGIN_ALLOW_THREADS
    if (begins)
        program_begin(program_of(self));
    done = wait_for_program(program_of(self), seconds);
    Py_END_ALLOW_THREADS
    return done;
}

static PyObject *program_start(PyObject *self, PyObject *unused)
{
    (void)unused;
    start_program(self);
    Py_RETURN_NONE;
}

static PyObject *wait_one_slice(PyObject *self, PyObject *timeout, bool begins)
{
    double seconds = PyFloat_AsDouble(timeout);
    if (seconds < 0 && PyErr_Occurred())
        return NULL;
    return PyBool_FromLong(run_for_one_slice(self, seconds, begins));
}

static PyObject *program_run(PyObject *self, PyObject *timeout)
{
    return wait_one_slice(self, timeout, true);
}

static PyObject *program_wait(PyObject *self, PyObject *timeout)
{
    return wait_one_slice(self, timeout, false);
}

static PyObject *program_moved(PyObject *self, PyObject *unused)
{
    (void)unused;
    return PyLong_FromLongLong(atomic_load(&program_of(self)->moved));
}

static PyObject *program_is_done(PyObject *self, PyObject *unused)
{
    (void)unused;
    return PyBool_FromLong(program_done(program_of(self)));
}

static PyObject *program_blocked(PyObject *self, PyObject *unused)
{
    (void)unused;
    Program *program = program_of(self);
    PyObject *rows = PyList_New(0);
    program_lock(program);
    for (int64_t i = 0; rows && i < program->lane_count; i++) {
        if (!lane_is_blocked(program, &program->lanes[i]))
            continue;
        PyObject *row = PyLong_FromLongLong(program->lanes[i].next - first_step(self));
        if (!row || PyList_Append(rows, row) < 0)
            Py_CLEAR(rows);
        Py_XDECREF(row);
    }
    program_unlock(program);
    return rows;
}

static PyObject *program_failed_row(PyObject *self, PyObject *unused)
{
    (void)unused;
    const Step *failed = program_of(self)->failed;
    return failed ? PyLong_FromLongLong(failed - first_step(self)) : Py_NewRef(Py_None);
}

static PyObject *program_stop(PyObject *self, PyObject *unused)
{
    (void)unused;
    unlist_program(program_of(self));
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"start", program_start, METH_NOARGS, NULL},
    {"run", program_run, METH_O, NULL},
    {"wait", program_wait, METH_O, NULL},
    {"moved", program_moved, METH_NOARGS, NULL},
    {"is_done", program_is_done, METH_NOARGS, NULL},
    {"blocked", program_blocked, METH_NOARGS, NULL},
    {"failed_row", program_failed_row, METH_NOARGS, NULL},
    {"stop", program_stop, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, program_new},
    {Py_tp_dealloc, program_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec program_spec = {"rmacore._native._core.Program", sizeof(ProgramObject), 0,
                            Py_TPFLAGS_DEFAULT, slots};
