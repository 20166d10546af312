/* A router's engine, which rmacore/_team/routers drives. Python has checked the arrays. */
#define PY_SSIZE_T_CLEAN
#include "binding.h"

#include <stdlib.h>
#include <string.h>

#include "engine/router.h"

/* What the methods return instead of a count of rows. */
enum { WAITING = -1, MISMATCHED = -2, LOST = -3 };

typedef struct {
    PyObject_HEAD
    Router router;
    Bins bins;
    Counter *events; /* NULL unless it waits natively */
    Doorbell *bell;
    double timeout;
    PyObject *inboxes; /* has the hooks, and owns all that the tables point to */
    PyObject *tables;
    /* The current call, whose arguments keep its memory valid */
    PyObject *started_with, *placed_with, *received;
    Column *columns; /* the sources, and then the targets */
    int64_t column_room, nbytes;
    bool working; /* its latest slice ended before its work did */
} Engine;

static Engine *engine_of(PyObject *self) { return (Engine *)self; }
static int64_t *numbers_of(PyObject *array) { return PyArray_DATA((PyArrayObject *)array); }
static int64_t length_of(PyObject *array) { return PyArray_DIM((PyArrayObject *)array, 0); }
static int64_t *listed_by(PyObject *array) { return array == Py_None ? NULL : numbers_of(array); }

static PyObject *new_numbers(int64_t count)
{
    npy_intp length = count;
    return PyArray_SimpleNew(1, &length, NPY_INT64);
}

/* Hooks */

/* Calls a method of the inboxes, with or without the GIL. What it returns, as an address. */
static bool call_hook(void *context, char **address, const char *name, const char *format, ...)
{
    PyGILState_STATE state = PyGILState_Ensure();
    va_list values;
    va_start(values, format);
    PyObject *args = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *method = args ? PyObject_GetAttrString(engine_of(context)->inboxes, name) : NULL;
    PyObject *result = method ? PyObject_CallObject(method, args) : NULL;
    bool succeeded = result;
    if (result && address)
        *address = PyLong_AsVoidPtr(result);
    Py_XDECREF(args);
    Py_XDECREF(method);
    Py_XDECREF(result);
    PyGILState_Release(state);
    return succeeded;
}

static bool put_hook(void *context, int64_t bin, int64_t offset, int64_t nbytes)
{
    return call_hook(context, NULL, "put", "(nnn)", bin, offset, nbytes);
}

static bool grant_hook(void *context, int64_t bin, int64_t credits)
{
    return call_hook(context, NULL, "grant", "(nn)", bin, credits);
}

static char *spool_hook(void *context, int64_t nbytes)
{
    char *address = NULL;
    call_hook(context, &address, "spool", "(n)", nbytes);
    return address;
}

static bool copy_hook(void *context, char *target, const char *source, int64_t nbytes, Direction way)
{
    return call_hook(context, NULL, "copy", "(nnnii)", (Py_ssize_t)target, (Py_ssize_t)source, nbytes,
                     way != FROM_GPU_TO_HOST, way != FROM_HOST_TO_GPU);
}

/* Making one */

static PyObject *engine_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    PyObject *inboxes, *ranks, *allowed, *pairs;
    long long own_bin, outbox, events, bell;
    int on_gpu;
    double timeout;
    if (!PyArg_ParseTuple(args, "OO!O!O!LLLLpd", &inboxes, &PyArray_Type, &ranks, &PyArray_Type,
                          &allowed, &PyArray_Type, &pairs, &own_bin, &outbox, &events, &bell,
                          &on_gpu, &timeout))
        return NULL;
    int64_t count = length_of(ranks);
    if (PyArray_NBYTES((PyArrayObject *)pairs) != count * (int64_t)sizeof(Pair))
        return PyErr_Format(PyExc_ValueError, "a pair has %zu bytes", sizeof(Pair));
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    Engine *engine = engine_of(self);
    engine->inboxes = Py_NewRef(inboxes), engine->tables = Py_NewRef(args);
    engine->bins = (Bins){count, own_bin, numbers_of(ranks), numbers_of(allowed)};
    engine->events = AS_POINTER(events), engine->bell = AS_POINTER(bell), engine->timeout = timeout;
    engine->router = (Router){
        .count = count,
        .own_bin = own_bin,
        .neighbors = PyMem_Calloc((size_t)count, sizeof(Neighbor)),
        .outbox = AS_POINTER(outbox),
        .hooks = {self, put_hook, grant_hook, spool_hook, on_gpu ? copy_hook : NULL},
    };
    if (!engine->router.neighbors) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    for (int64_t bin = 0; bin < count; bin++)
        memcpy(&engine->router.neighbors[bin].pair, (Pair *)numbers_of(pairs) + bin, sizeof(Pair));
    return self;
}

static void end_call(Engine *engine)
{
    Py_CLEAR(engine->started_with);
    Py_CLEAR(engine->placed_with);
    Py_CLEAR(engine->received);
}

static void engine_dealloc(PyObject *self)
{
    Engine *engine = engine_of(self);
    end_call(engine);
    Py_DECREF(engine->inboxes);
    Py_DECREF(engine->tables);
    PyMem_Free(engine->router.neighbors);
    PyMem_Free(engine->columns);
    free_instance(self);
}

/* Sorting */

static PyObject *sorted_rows(const Listing *listing, int64_t bin_count, bool with_holes)
{
    PyObject *order = new_numbers(listing->count), *starts = new_numbers(bin_count + 1);
    PyObject *holes = with_holes ? new_numbers(listing->count) : Py_NewRef(Py_None), *result = NULL;
    if (order && starts && holes) {
        rows_sort(listing, bin_count, numbers_of(order), numbers_of(starts));
        for (int64_t i = 0; with_holes && i < listing->count; i++)
            numbers_of(holes)[i] = listing->entries[i].row;
        result = PyTuple_Pack(3, order, starts, holes);
    }
    Py_XDECREF(order);
    Py_XDECREF(starts);
    Py_XDECREF(holes);
    return result;
}

static PyObject *sort(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    enum { RANKS, LEAVING_ONLY };
    (void)count;
    PyArrayObject *ranks = (PyArrayObject *)args[RANKS];
    if (!PyArray_CheckExact(args[RANKS]) || PyArray_NDIM(ranks) != 1 || !PyArray_ISSIGNED(ranks) ||
        !PyArray_ISCARRAY_RO(ranks) || PyArray_ITEMSIZE(ranks) < 4)
        Py_RETURN_NONE;
    Destinations destinations = {PyArray_DATA(ranks), PyArray_DIM(ranks, 0),
                                 PyArray_ITEMSIZE(ranks) == 4};
    const Bins *bins = &engine_of(self)->bins;
    bool leaving_only = args[LEAVING_ONLY] == Py_True;
    Listing listing = {0};
    int64_t outcome = rows_list(&listing, bins, destinations, leaving_only);
    PyObject *result = outcome == ROWS_LISTED ? sorted_rows(&listing, bins->count + 1, leaving_only)
                       : outcome == ROWS_NO_MEMORY ? PyErr_NoMemory()
                                                   : PyLong_FromLongLong(outcome);
    free(listing.entries);
    return result;
}

/* Migrating */

static Column column_of(PyArrayObject *array)
{
    Column column = {PyArray_DATA(array), PyArray_STRIDE(array, 0), PyArray_ITEMSIZE(array)};
    for (int axis = 1; axis < PyArray_NDIM(array); axis++)
        column.row_bytes *= PyArray_DIM(array, axis);
    return column;
}

PyObject *are_apart_and_writable(PyObject *module, PyObject *arrays)
{
    (void)module;
    for (Py_ssize_t i = 0; i < PyTuple_Size(arrays); i++) {
        PyArrayObject *one = (PyArrayObject *)PyTuple_GetItem(arrays, i);
        if (!PyArray_CheckExact((PyObject *)one) || !PyArray_ISWRITEABLE(one) ||
            !PyArray_IS_C_CONTIGUOUS(one))
            Py_RETURN_FALSE;
        for (Py_ssize_t j = 0; j < i; j++) {
            PyArrayObject *other = (PyArrayObject *)PyTuple_GetItem(arrays, j);
            if (PyArray_BYTES(one) < PyArray_BYTES(other) + PyArray_NBYTES(other) &&
                PyArray_BYTES(other) < PyArray_BYTES(one) + PyArray_NBYTES(one))
                Py_RETURN_FALSE;
        }
    }
    Py_RETURN_TRUE;
}

PyObject *fill_holes(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    enum { HOLES, BEFORE, AFTER };
    (void)module, (void)count;
    Holes holes = {numbers_of(args[HOLES]), length_of(args[HOLES]), PyLong_AsLongLong(args[BEFORE]),
                   PyLong_AsLongLong(args[AFTER])};
    int64_t moving = holes_count_movers(holes), arriving = holes.after - holes.before + holes.count;
    PyObject *movers = new_numbers(moving), *places = new_numbers(moving + arriving), *result = NULL;
    if (movers && places) {
        holes_fill(holes, numbers_of(movers), numbers_of(places));
        result = PyTuple_Pack(2, movers, places);
    }
    Py_XDECREF(movers);
    Py_XDECREF(places);
    return result;
}

/* Running a call */

/* Works, and waits if it can do so natively, for one slice. */
static RouterStatus run_slice(Engine *engine, double seconds)
{
    double now = os_now(), work_until = now + SLICE_SECONDS, wait_until = now + seconds;
    for (;;) {
        uint64_t next_event = engine->events ? atomic_load(engine->events) + 1 : 0;
        RouterStatus status = router_turn(&engine->router);
        if (status != ROUTER_IDLE && status != ROUTER_WORKING)
            return status;
        now = os_now();
        if (status == ROUTER_WORKING
                ? now > work_until
                : !engine->events || now >= wait_until ||
                      !wait_for_counter(engine->events, next_event, engine->bell, wait_until - now))
            return status;
    }
}

/* A small call seldom takes longer than letting go of the GIL would. */
static RouterStatus run_briefly(Engine *engine)
{
    for (int turns = 0; turns < 8; turns++) {
        uint64_t next_event = engine->events ? atomic_load(engine->events) + 1 : 0;
        RouterStatus status = router_turn(&engine->router);
        if (status == ROUTER_IDLE ? !engine->events || !wait_briefly(engine->events, next_event)
                                  : status != ROUTER_WORKING)
            return status;
    }
    return ROUTER_WORKING;
}

static PyObject *advance(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    Engine *engine = engine_of(self);
    RouterStatus status = engine->nbytes < GIL_BYTES ? run_briefly(engine) : ROUTER_WORKING;
    if (status == ROUTER_WORKING || (status == ROUTER_IDLE && engine->events)) {
        double seconds = one_slice(engine->timeout);
        Py_BEGIN_ALLOW_THREADS
        status = run_slice(engine, seconds);
        Py_END_ALLOW_THREADS
    }
    engine->working = status == ROUTER_WORKING;
    if (status == ROUTER_FAILED)
        return NULL;
    if (status != ROUTER_DONE)
        return PyLong_FromLong(status == ROUTER_MISMATCH ? MISMATCHED
                               : status == ROUTER_LOST   ? LOST
                                                         : WAITING);
    return PyLong_FromLongLong(router_count_arrivals(&engine->router));
}

/* Each is a NumPy array, or the address and the bytes a row of adjacent rows on a GPU. */
static Rows read_rows(PyObject *arrays, Column *columns, PyObject *listed)
{
    Py_ssize_t count = PyTuple_Size(arrays);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = PyTuple_GetItem(arrays, i);
        if (PyArray_Check(item)) {
            columns[i] = column_of((PyArrayObject *)item);
        } else {
            int64_t row_bytes = PyLong_AsLongLong(PyTuple_GetItem(item, 1));
            columns[i] = (Column){PyLong_AsVoidPtr(PyTuple_GetItem(item, 0)), row_bytes, row_bytes};
        }
    }
    return (Rows){columns, count, listed_by(listed), 0, 0};
}

static PyObject *start(PyObject *self, PyObject *args)
{
    enum { CALL, DELIVERY, LABEL, SOURCES, ORDER, STARTS };
    Engine *engine = engine_of(self);
    if (engine->started_with)
        Py_RETURN_NONE;
    PyObject *sources = PyTuple_GetItem(args, SOURCES);
    int64_t room = 2 * PyTuple_Size(sources);
    if (room > engine->column_room) {
        Column *columns = PyMem_Realloc(engine->columns, (size_t)room * sizeof(Column));
        if (!columns)
            return PyErr_NoMemory();
        engine->columns = columns, engine->column_room = room;
    }
    Rows source = read_rows(sources, engine->columns, PyTuple_GetItem(args, ORDER));
    Head head = {.call = PyLong_AsLong(PyTuple_GetItem(args, CALL)),
                 .delivery = PyLong_AsLongLong(PyTuple_GetItem(args, DELIVERY))};
    memcpy(&head.label, PyBytes_AsString(PyTuple_GetItem(args, LABEL)), sizeof head.label);
    for (int64_t i = 0; i < source.column_count; i++)
        head.row_bytes += source.columns[i].row_bytes;
    const int64_t *starts = numbers_of(PyTuple_GetItem(args, STARTS));
    engine->started_with = Py_NewRef(args);
    engine->nbytes = starts[engine->router.count] * head.row_bytes;
    router_start(&engine->router, head, source, starts);
    return advance(self, NULL);
}

static PyObject *place(PyObject *self, PyObject *args)
{
    enum { TARGETS, PLACES, MOVERS };
    Engine *engine = engine_of(self);
    Router *router = &engine->router;
    Column *columns = engine->columns + router->source.column_count;
    Rows target = read_rows(PyTuple_GetItem(args, TARGETS), columns, PyTuple_GetItem(args, PLACES));
    Rows kept = router->source;
    PyObject *movers = PyTuple_GetItem(args, MOVERS);
    kept.first = router->sent[router->own_bin];
    kept.count = router->sent[router->own_bin + 1] - kept.first;
    if (movers != Py_None)
        kept = (Rows){columns, target.column_count, numbers_of(movers), 0, length_of(movers)};
    if (!(engine->received = new_numbers(router->count + 1)))
        return NULL;
    int64_t *received = numbers_of(engine->received);
    engine->placed_with = Py_NewRef(args);
    router_place(router, target, kept, received);
    engine->nbytes += received[router->count] * router->head.row_bytes;
    return advance(self, NULL);
}

static PyObject *end(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    Engine *engine = engine_of(self);
    PyObject *received = Py_NewRef(engine->received ? engine->received : Py_None);
    end_call(engine);
    return received;
}

static PyObject *can_advance(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(engine_of(self)->working || router_has_news(&engine_of(self)->router));
}

static PyObject *awaited(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    const Router *router = &engine_of(self)->router;
    PyObject *bins = PyList_New(0);
    for (int64_t bin = 0; bins && bin < router->count; bin++) {
        if (!router_awaits(router, bin))
            continue;
        PyObject *number = PyLong_FromLongLong(bin);
        if (!number || PyList_Append(bins, number) < 0)
            Py_CLEAR(bins);
        Py_XDECREF(number);
    }
    return bins;
}

static PyObject *head_of(PyObject *self, PyObject *number)
{
    const Router *router = &engine_of(self)->router;
    int64_t bin = PyLong_AsLongLong(number);
    const Head *head = bin == router->own_bin ? &router->head : &router->neighbors[bin].head;
    return Py_BuildValue("nny#", head->call, head->delivery, &head->label,
                         (Py_ssize_t)sizeof head->label);
}

static PyMethodDef methods[] = {
    {"sort", AS_METHOD(sort), METH_FASTCALL, NULL},
    {"start", start, METH_VARARGS, NULL},
    {"place", place, METH_VARARGS, NULL},
    {"advance", advance, METH_NOARGS, NULL},
    {"end", end, METH_NOARGS, NULL},
    {"can_advance", can_advance, METH_NOARGS, NULL},
    {"awaited", awaited, METH_NOARGS, NULL},
    {"head", head_of, METH_O, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"calls", T_LONGLONG, offsetof(Engine, router.calls), READONLY, NULL},
    {"culprit", T_LONGLONG, offsetof(Engine, router.culprit), READONLY, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, engine_new},
    {Py_tp_dealloc, engine_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {0},
};

PyType_Spec router_spec = {"rmacore._native._core.RouterEngine", sizeof(Engine), 0,
                           Py_TPFLAGS_DEFAULT, slots};
