/* Whole calls by way of a messenger. A wait that outlasts one slice goes on in Python. */
#include "messenger.h"

bool poll_for_one_slice(MessengerBase *self, Test is_over, void *context, double seconds)
{
    seconds = one_slice(seconds);
    if (seconds > 0 && poll_briefly(&self->messenger, is_over, context))
        return true;
    bool over;
    Py_BEGIN_ALLOW_THREADS
    over = wait_until(is_over, context, self->messenger.bell, seconds);
    Py_END_ALLOW_THREADS
    return over;
}

static bool counter_has_reached(void *context)
{
    const uint64_t *counter_and_value = context;
    return counter_reached(AS_POINTER(counter_and_value[0]), counter_and_value[1]);
}

bool poll_for_counter(MessengerBase *self, Counter *counter, uint64_t value, double seconds)
{
    uint64_t counter_and_value[] = {(uintptr_t)counter, value};
    bool reached = poll_for_one_slice(self, counter_has_reached, counter_and_value, seconds);
    release_kept(self);
    return reached;
}

static bool succeeded(PyObject *result)
{
    Py_XDECREF(result);
    return result;
}

static bool is_in_python(const MessengerBase *self)
{
    return self->messenger.link == &self->queue.link;
}

bool serve_once(MessengerBase *self)
{
    if (is_in_python(self))
        return succeeded(PyObject_CallMethod((PyObject *)self, "serve", NULL));
    poll_messenger(&self->messenger);
    return true;
}

/* Operations */

typedef struct {
    Messenger *messenger;
    int64_t rank;
    Ticket ticket;
    Stage stage;
} Awaited;

static bool has_reached(void *context)
{
    const Awaited *awaited = context;
    if (!links_try_lock())
        return false;
    bool reached =
        messenger_has_reached(awaited->messenger, awaited->rank, awaited->ticket, awaited->stage);
    links_unlock();
    return reached;
}

void release_kept(MessengerBase *self)
{
    if (!Py_SIZE(self->kept))
        return;
    Py_ssize_t count = 0;
    lock_links_sharing_gil();
    for (; count < PyList_Size(self->kept); count++) {
        PyObject *entry = PyList_GetItem(self->kept, count);
        Awaited awaited = {&self->messenger, PyLong_AsLongLong(PyTuple_GetItem(entry, 0)),
                           PyLong_AsUnsignedLongLong(PyTuple_GetItem(entry, 1)), STAGE_ENDED};
        if (!has_reached(&awaited))
            break;
    }
    links_unlock();
    if (count)
        PyList_SetSlice(self->kept, 0, count, NULL);
}

/* Any error that is set stays so. */
static void keep(MessengerBase *self, Awaited awaited, PyObject *owner)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    release_kept(self);
    PyObject *entry =
        Py_BuildValue("LKO", (long long)awaited.rank, (unsigned long long)awaited.ticket, owner);
    if (!entry || PyList_Append(self->kept, entry) < 0)
        Py_INCREF(owner);
    Py_XDECREF(entry);
    PyErr_Restore(type, error, traceback);
}

static Stage stage_on_return(const MessengerBase *self, const Operation *operation)
{
    /* A link in Python moves nothing by itself. */
    if (operation->done && !is_in_python(self))
        return STAGE_ISSUED;
    return operation->kind == OPERATION_WRITE ? STAGE_SENT : STAGE_ENDED;
}

bool perform(MessengerBase *self, const Operation *operation, PyObject *owner)
{
    Messenger *messenger = &self->messenger;
    Awaited awaited = {messenger, operation->rank, 0, stage_on_return(self, operation)};
    lock_links_sharing_gil();
    PyThreadState *saved = operation->nbytes < GIL_BYTES ? NULL : PyEval_SaveThread();
    awaited.ticket = messenger_submit(messenger, operation);
    /* The thread will issue the rest. Without it, the application's next call might be MPI's. */
    bool is_over = (awaited.ticket && awaited.stage == STAGE_ISSUED && messenger->has_thread) ||
                   messenger_has_reached(messenger, awaited.rank, awaited.ticket, awaited.stage);
    links_unlock();
    if (saved)
        PyEval_RestoreThread(saved);
    is_over = is_over || poll_for_one_slice(self, has_reached, &awaited, self->timeout) ||
              succeeded(PyObject_CallMethod((PyObject *)self, "_await_ticket", "LKi",
                                            (long long)awaited.rank,
                                            (unsigned long long)awaited.ticket, awaited.stage));
    if (!is_over || awaited.stage == STAGE_ISSUED)
        keep(self, awaited, owner);
    return is_over;
}

/* Flushing */

static bool is_flushed(void *context)
{
    const Awaited *awaited = context;
    if (!links_try_lock())
        return false;
    Messenger *messenger = awaited->messenger;
    bool flushed = !messenger->failure && messenger_unflushed(messenger, awaited->rank) < 0;
    links_unlock();
    return flushed;
}

bool flush_natively(MessengerBase *self, int64_t rank)
{
    Awaited awaited = {.messenger = &self->messenger, .rank = rank};
    lock_links_sharing_gil();
    messenger_flush(awaited.messenger, rank);
    bool is_over = is_flushed(&awaited), has_failed = awaited.messenger->failure;
    links_unlock();
    if (!is_over && !has_failed)
        is_over = poll_for_one_slice(self, is_flushed, &awaited, self->timeout);
    is_over = is_over || succeeded(PyObject_CallMethod((PyObject *)self, "_await_flush", "L",
                                                       (long long)rank));
    if (is_over)
        release_kept(self);
    return is_over;
}

/* Rounds */

void count_round(MessengerBase *self)
{
    self->doubling.number = (int32_t)((uint32_t)self->doubling.number + 1);
}

static bool round_is_over(void *doubling)
{
    if (!links_try_lock())
        return false;
    bool is_over = doubling_advance(doubling);
    links_unlock();
    return is_over;
}

Control *combine_between_nodes(MessengerBase *self, const char *data, int64_t nbytes, bool joins)
{
    Doubling *doubling = &self->doubling;
    Control *own = malloc(sizeof *own + (size_t)nbytes);
    if (!own) {
        PyErr_NoMemory();
        return NULL;
    }
    own->nbytes = nbytes;
    memcpy(own->data, data, (size_t)nbytes);
    doubling_begin(doubling, own, joins);
    if (poll_for_one_slice(self, round_is_over, doubling, self->timeout) ||
        succeeded(PyObject_CallMethod((PyObject *)self, "_await_round", NULL)))
        return doubling->held;
    free(doubling->held);
    return NULL;
}
