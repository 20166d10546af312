/* Points the steps of a program at other buffers, between its runs.
 *
 * The table names buffer `n` by the address `n + 1`. A buffer may be shorter than the one that the
 * steps were planned for: the engine ends each copy where either of its buffers ends. */
#include "binding.h"

typedef struct {
    Place *place;
    int64_t buffer;
} BufferUse;

typedef struct {
    char *base;
    const int64_t *code;
    int64_t run[3]; /* the code of a contiguous array */
} Buffer;

typedef struct {
    PyObject_HEAD
    PyObject *table, *held;
    Buffer *buffers;
    BufferUse *uses;
    Py_ssize_t buffer_count, use_count;
} BuffersObject;

static void note_use(BuffersObject *self, Place *place)
{
    int64_t buffer = (int64_t)(uintptr_t)place->base - 1;
    if (0 <= buffer && buffer < self->buffer_count)
        self->uses[self->use_count++] = (BufferUse){place, buffer};
}

static PyObject *buffers_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    PyArrayObject *table;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "O!n", &PyArray_Type, &table, &count))
        return NULL;
    BuffersObject *self = (BuffersObject *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    size_t rows = (size_t)PyArray_NBYTES(table) / sizeof(Step);
    self->table = Py_NewRef((PyObject *)table);
    self->buffer_count = count;
    self->buffers = PyMem_Calloc((size_t)count, sizeof(Buffer));
    self->uses = PyMem_Calloc(2 * rows, sizeof(BufferUse));
    if (!self->buffers || !self->uses) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    for (Step *step = PyArray_DATA(table); rows--; step++) {
        note_use(self, &step->transfer.source);
        note_use(self, &step->transfer.target);
    }
    return (PyObject *)self;
}

static void buffers_dealloc(PyObject *object)
{
    BuffersObject *self = (BuffersObject *)object;
    PyMem_Free(self->buffers);
    PyMem_Free(self->uses);
    Py_DECREF(self->table);
    Py_XDECREF(self->held);
    free_instance(object);
}

/* A contiguous array, a tuple that begins with an address and a form's code, or None. */
static bool read_buffer(PyObject *given, Buffer *buffer)
{
    *buffer = (Buffer){NULL, buffer->run, {0, NODE_RUN, 0}};
    if (PyArray_Check(given)) {
        buffer->base = PyArray_DATA((PyArrayObject *)given);
        buffer->run[1 + NODE_BYTES] = PyArray_NBYTES((PyArrayObject *)given);
    } else if (given != Py_None) {
        PyObject *code = PyTuple_GetItem(given, 1);
        if (!code)
            return false;
        buffer->base = PyLong_AsVoidPtr(PyTuple_GetItem(given, 0));
        buffer->code = PyArray_DATA((PyArrayObject *)code);
    }
    return true;
}

static PyObject *point(PyObject *object, PyObject *list)
{
    BuffersObject *self = (BuffersObject *)object;
    for (Py_ssize_t i = 0; i < self->buffer_count; i++) {
        PyObject *given = PyList_GetItem(list, i);
        if (!given || !read_buffer(given, &self->buffers[i]))
            return NULL;
    }
    for (BufferUse *use = self->uses; use < self->uses + self->use_count; use++) {
        use->place->base = self->buffers[use->buffer].base;
        use->place->code = self->buffers[use->buffer].code;
    }
    PyObject *earlier = self->held;
    self->held = Py_NewRef(list);
    Py_XDECREF(earlier);
    Py_RETURN_NONE;
}

static PyObject *release(PyObject *object, PyObject *unused)
{
    (void)unused;
    Py_CLEAR(((BuffersObject *)object)->held);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"point", point, METH_O, NULL},
    {"release", release, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, buffers_new},
    {Py_tp_dealloc, buffers_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec buffers_spec = {"rmacore._native._core.Buffers", sizeof(BuffersObject), 0,
                            Py_TPFLAGS_DEFAULT, slots};
