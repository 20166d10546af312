/* The calls of a router, from start to end. They ask Python for whatever is unusual: the inboxes
 * for what needs the transport, and the router for long waits, errors and some results. */
#define PY_SSIZE_T_CLEAN
#include "rows.h"

#include <string.h>

#include "engine/router.h"
#include "messenger.h"

/* Python makes larger results, since it may have memory for them that is touched already. */
#define SMALL_RESULT_BYTES (256 << 10)
#define BRIEF_TURNS 8

typedef struct {
    PyObject_HEAD
    Router router;
    Bins bins;
    Counter *events; /* NULL unless it waits natively */
    MessengerBase *messenger; /* or by this, which also reaches the unmapped neighbours */
    int key;                  /* of the staging's segment */
    Doorbell *bell;
    double timeout;
    PyObject *made_with; /* the constructor's arguments, which own all that is pointed to */
    PyObject *inboxes;
    PyObject *labels; /* by layout: the label, or None if it is not plain, and its dtypes */

    /* The current call */
    PyObject *caller; /* the router; NULL between calls */
    PyObject *spools;
    Column *columns; /* the sources, and then the targets */
    int64_t column_room;
    bool working; /* its latest slice ended before its work did */
} Engine;

static Engine *engine_of(PyObject *self) { return (Engine *)self; }

/* Hooks */

/* Calls a method of the inboxes, with or without the GIL. With `address`, it returns one. */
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

static bool send_far(Engine *engine, int64_t bin, int64_t offset, int64_t nbytes, int64_t slot,
                     int64_t amount)
{
    const int64_t run[] = {0, NODE_RUN, nbytes};
    Operation put = {
        .kind = OPERATION_WRITE, .rank = engine->bins.ranks[bin], .nbytes = nbytes,
        .here = {engine->router.outbox, run, 0}, .here_words = 3,
        .key = engine->key, .there = {AS_POINTER(offset), run, 0}, .there_words = 3,
        .slot = (int32_t)slot, .amount = (uint64_t)amount,
    };
    PyGILState_STATE state = PyGILState_Ensure();
    bool is_sent = perform(engine->messenger, &put, engine->inboxes);
    PyGILState_Release(state);
    return is_sent;
}

static const Pair *pair_of(void *context, int64_t bin)
{
    return &engine_of(context)->router.neighbors[bin].pair;
}

static bool put_hook(void *context, int64_t bin, int64_t offset, int64_t nbytes)
{
    if (engine_of(context)->messenger)
        return send_far(context, bin, offset, nbytes, pair_of(context, bin)->arrivals_slot, 1);
    return call_hook(context, NULL, "put", "(nnn)", bin, offset, nbytes);
}

static bool grant_hook(void *context, int64_t bin, int64_t credits)
{
    if (engine_of(context)->messenger)
        return send_far(context, bin, 0, 0, pair_of(context, bin)->credits_slot, credits);
    return call_hook(context, NULL, "grant", "(nn)", bin, credits);
}

static char *spool_hook(void *context, int64_t nbytes)
{
    char *address = NULL;
    call_hook(context, &address, "spool", "(On)", engine_of(context)->spools, nbytes);
    return address;
}

static bool copy_hook(void *context, char *target, const char *source, int64_t nbytes,
                      Direction way)
{
    return call_hook(context, NULL, "copy", "(nnnii)", (Py_ssize_t)target, (Py_ssize_t)source,
                     nbytes, way != FROM_GPU_TO_HOST, way != FROM_HOST_TO_GPU);
}

/* Making one */

static PyObject *engine_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    PyObject *inboxes, *ranks, *allowed, *pairs;
    long long own_bin, outbox, events, bell, messenger;
    int key, on_gpu;
    double timeout;
    if (!PyArg_ParseTuple(args, "OO!O!O!LLLLLipd", &inboxes, &PyArray_Type, &ranks, &PyArray_Type,
                          &allowed, &PyArray_Type, &pairs, &own_bin, &outbox, &events, &bell,
                          &messenger, &key, &on_gpu, &timeout))
        return NULL;
    int64_t count = length_of(ranks);
    if (PyArray_NBYTES((PyArrayObject *)pairs) != count * (int64_t)sizeof(Pair))
        return PyErr_Format(PyExc_ValueError, "a pair has %zu bytes", sizeof(Pair));
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    Engine *engine = engine_of(self);
    engine->made_with = Py_NewRef(args), engine->inboxes = inboxes;
    engine->labels = PyDict_New(), engine->spools = PyList_New(0);
    engine->bins = (Bins){count, own_bin, numbers_of(ranks), numbers_of(allowed)};
    engine->events = AS_POINTER(events), engine->bell = AS_POINTER(bell), engine->timeout = timeout;
    engine->messenger = AS_POINTER(messenger), engine->key = key;
    engine->router = (Router){
        .count = count,
        .own_bin = own_bin,
        .neighbors = PyMem_Calloc((size_t)count, sizeof(Neighbor)),
        .outbox = AS_POINTER(outbox),
        .hooks = {self, put_hook, grant_hook, spool_hook, on_gpu ? copy_hook : NULL},
    };
    if (!engine->router.neighbors || !engine->labels || !engine->spools) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    for (int64_t bin = 0; bin < count; bin++)
        memcpy(&engine->router.neighbors[bin].pair, (Pair *)numbers_of(pairs) + bin, sizeof(Pair));
    return self;
}

static void engine_dealloc(PyObject *self)
{
    Engine *engine = engine_of(self);
    Py_DECREF(engine->made_with);
    Py_XDECREF(engine->labels);
    Py_XDECREF(engine->spools);
    PyMem_Free(engine->router.neighbors);
    PyMem_Free(engine->columns);
    free_instance(self);
}

/* The steps of a call */

static bool has_news(void *router) { return router_has_news(router); }

static bool await_news(Engine *engine, uint64_t next_event, double seconds)
{
    if (engine->messenger)
        return wait_until(has_news, &engine->router, engine->bell, seconds);
    return engine->events && wait_for_counter(engine->events, next_event, engine->bell, seconds);
}

static bool await_news_briefly(Engine *engine, uint64_t next_event)
{
    if (engine->messenger)
        return poll_briefly(&engine->messenger->messenger, has_news, &engine->router);
    return engine->events && wait_briefly(engine->events, next_event);
}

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
                : now >= wait_until || !await_news(engine, next_event, wait_until - now))
            return status;
    }
}

/* A small call seldom takes longer than letting go of the GIL would. */
static RouterStatus run_briefly(Engine *engine)
{
    for (int turns = 0; turns < BRIEF_TURNS; turns++) {
        uint64_t next_event = engine->events ? atomic_load(engine->events) + 1 : 0;
        RouterStatus status = router_turn(&engine->router);
        if (status == ROUTER_IDLE ? !await_news_briefly(engine, next_event)
                                  : status != ROUTER_WORKING)
            return status;
    }
    return ROUTER_WORKING;
}

static bool tell_caller(Engine *engine, const char *method)
{
    PyObject *result = PyObject_CallMethod(engine->caller, method, "O", engine);
    Py_XDECREF(result);
    return result;
}

/* Until the step is done, in which about `nbytes` move. False with an error set. */
static bool run(Engine *engine, int64_t nbytes)
{
    for (;;) {
        RouterStatus status = nbytes < GIL_BYTES ? run_briefly(engine) : ROUTER_WORKING;
        bool waits_natively = engine->events || engine->messenger;
        if (status == ROUTER_WORKING || (status == ROUTER_IDLE && waits_natively)) {
            double seconds = one_slice(engine->timeout);
            Py_BEGIN_ALLOW_THREADS
            status = run_slice(engine, seconds);
            Py_END_ALLOW_THREADS
        }
        if (status == ROUTER_DONE || status == ROUTER_FAILED)
            return status == ROUTER_DONE;
        engine->working = status == ROUTER_WORKING;
        if (!tell_caller(engine, status == ROUTER_MISMATCH ? "_raise_mismatch"
                                 : status == ROUTER_LOST   ? "_raise_lost"
                                                           : "_block"))
            return false;
    }
}

static int64_t *listed_by(PyObject *rows) { return rows == Py_None ? NULL : numbers_of(rows); }

/* `read_columns`, for arrays that may be on a GPU. */
static bool find_columns(Engine *engine, PyObject *arrays, Column *columns)
{
    PyObject *found = engine->router.hooks.copy
                          ? PyObject_CallMethod(engine->inboxes, "locate", "(O)", arrays)
                          : Py_NewRef(arrays);
    if (found)
        read_columns(found, columns);
    Py_XDECREF(found);
    return found;
}

/* The label of plain arrays with enough rows; otherwise None. */
static PyObject *label_of(Engine *engine, PyObject *caller, PyObject *arrays, int64_t count,
                          bool exact)
{
    PyObject *key =
        engine->router.hooks.copy ? Py_NewRef(Py_None) : layout_key(arrays, count, exact);
    if (!key || key == Py_None)
        return key;
    PyObject *entry = Py_XNewRef(PyDict_GetItem(engine->labels, key));
    if (!entry)
        entry = PyObject_CallMethod(caller, "_learn_label", "OOO", engine->labels, key, arrays);
    PyObject *label = entry ? Py_NewRef(PyTuple_GetItem(entry, 0)) : NULL;
    Py_XDECREF(entry);
    Py_DECREF(key);
    return label;
}

/* Whoever gets true must call `leave`. */
static bool enter(Engine *engine, PyObject *caller)
{
    if (engine->caller) {
        Py_XDECREF(PyObject_CallMethod(caller, "_refuse_second_thread", NULL));
        return false;
    }
    engine->caller = caller;
    return true;
}

static void leave(Engine *engine)
{
    PyList_SetSlice(engine->spools, 0, PY_SSIZE_T_MAX, NULL);
    engine->caller = NULL;
}

/* Sends until the rows that arrive can be placed. */
static bool start(Engine *engine, Head head, PyObject *label, PyObject *arrays, PyObject *order,
                  PyObject *starts)
{
    int64_t count = PyTuple_Size(arrays);
    if (2 * count > engine->column_room) {
        Column *columns = PyMem_Realloc(engine->columns, (size_t)(2 * count) * sizeof(Column));
        if (!columns)
            return PyErr_NoMemory();
        engine->columns = columns, engine->column_room = 2 * count;
    }
    if (!find_columns(engine, arrays, engine->columns))
        return false;
    memcpy(&head.label, PyBytes_AsString(label), sizeof head.label);
    for (int64_t i = 0; i < count; i++)
        head.row_bytes += engine->columns[i].row_bytes;
    Rows source = {engine->columns, count, listed_by(order), 0, 0};
    router_start(&engine->router, head, source, numbers_of(starts));
    return run(engine, numbers_of(starts)[engine->router.count] * head.row_bytes);
}

/* Moves the rest, and returns where each bin's rows start. With `movers`, those are the own rows.
 */
static PyObject *finish(Engine *engine, PyObject *arrays, PyObject *places, PyObject *movers)
{
    Router *router = &engine->router;
    Rows kept = router->source;
    Column *columns = engine->columns + kept.column_count;
    Rows target = {columns, kept.column_count, listed_by(places), 0, 0};
    kept.first = router->sent[router->own_bin];
    kept.count = router->sent[router->own_bin + 1] - kept.first;
    if (movers)
        kept = (Rows){columns, kept.column_count, numbers_of(movers), 0, length_of(movers)};
    PyObject *received =
        find_columns(engine, arrays, columns) ? new_numbers(router->count + 1) : NULL;
    if (!received)
        return NULL;
    router_place(router, target, kept, numbers_of(received));
    int64_t rows = router->sent[router->count] + numbers_of(received)[router->count];
    if (!run(engine, rows * router->head.row_bytes))
        Py_CLEAR(received);
    return received;
}

/* The calls */

static PyObject *sort(PyObject *self, PyObject *const *args, Py_ssize_t Py_UNUSED(count))
{
    return sort_rows(&engine_of(self)->bins, args[0], args[1] == Py_True);
}

static PyObject *new_results(Engine *engine, PyObject *like, int64_t count)
{
    if (!engine->router.hooks.copy && count * engine->router.head.row_bytes < SMALL_RESULT_BYTES)
        return new_arrays_like(like, count);
    return PyObject_CallMethod(engine->caller, "_new_results", "OOn", engine, like, count);
}

static PyObject *transfer(PyObject *self, PyObject *const *args, Py_ssize_t Py_UNUSED(count))
{
    enum { CALLER, CALL, DELIVERY, LABEL, ARRAYS, ORDER, STARTS, PLACES };
    Engine *engine = engine_of(self);
    Head head = {.call = PyLong_AsLong(args[CALL]), .delivery = PyLong_AsLongLong(args[DELIVERY])};
    PyObject *arrays = as_arrays(args[ARRAYS]), *results = NULL, *received = NULL, *outcome = NULL;
    if (!arrays)
        return NULL;
    int64_t rows = numbers_of(args[STARTS])[length_of(args[STARTS]) - 1];
    PyObject *label = args[LABEL] != Py_None
                          ? Py_NewRef(args[LABEL])
                          : label_of(engine, args[CALLER], arrays, rows, head.call == CALL_REPLY);
    if (label == Py_None) {
        outcome = Py_NewRef(Py_None);
    } else if (label && enter(engine, args[CALLER])) {
        if (start(engine, head, label, arrays, args[ORDER], args[STARTS]) &&
            (results = new_results(engine, arrays,
                                   args[PLACES] == Py_None ? router_count_arrivals(&engine->router)
                                                           : length_of(args[PLACES]))) &&
            (received = finish(engine, results, args[PLACES], NULL)))
            outcome = PyTuple_Pack(2, results, received);
        leave(engine);
    }
    Py_DECREF(arrays);
    Py_XDECREF(label);
    Py_XDECREF(results);
    Py_XDECREF(received);
    return outcome;
}

static PyObject *with_room(Engine *engine, PyObject *arrays, int64_t before, int64_t after)
{
    for (Py_ssize_t i = 0; i < PyTuple_Size(arrays); i++)
        if (length_of(PyTuple_GetItem(arrays, i)) < after)
            return PyObject_CallMethod(engine->caller, "_with_room", "Onn", arrays, before, after);
    return Py_NewRef(arrays);
}

static PyObject *fill(Engine *engine, PyObject *arrays, PyObject *holes, int64_t before)
{
    int64_t after = before - length_of(holes) + router_count_arrivals(&engine->router);
    PyObject *results = with_room(engine, arrays, before, after);
    PyObject *filling = results ? plan_filling(holes, before, after) : NULL;
    PyObject *received =
        filling ? finish(engine, results, PyTuple_GetItem(filling, 1), PyTuple_GetItem(filling, 0))
                : NULL;
    PyObject *outcome = received ? Py_BuildValue("On", results, after) : NULL;
    Py_XDECREF(results);
    Py_XDECREF(filling);
    Py_XDECREF(received);
    return outcome;
}

static PyObject *migrate(PyObject *self, PyObject *const *args, Py_ssize_t Py_UNUSED(count))
{
    enum { CALLER, ARRAYS, BEFORE, ORDER, STARTS, HOLES, CHECKED };
    Engine *engine = engine_of(self);
    int64_t before = PyLong_AsLongLong(args[BEFORE]);
    PyObject *arrays = as_arrays(args[ARRAYS]), *outcome = NULL;
    PyObject *label = arrays ? label_of(engine, args[CALLER], arrays, before, false) : NULL;
    if (label == Py_None ||
        (label && args[CHECKED] != Py_True && !are_apart_and_writable(arrays))) {
        outcome = Py_NewRef(Py_None);
    } else if (label && enter(engine, args[CALLER])) {
        if (start(engine, (Head){.call = CALL_MIGRATE}, label, arrays, args[ORDER], args[STARTS]))
            outcome = fill(engine, arrays, args[HOLES], before);
        leave(engine);
    }
    Py_XDECREF(arrays);
    Py_XDECREF(label);
    return outcome;
}

/* What Python asks while it waits */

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
    {"transfer", AS_METHOD(transfer), METH_FASTCALL, NULL},
    {"migrate", AS_METHOD(migrate), METH_FASTCALL, NULL},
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
