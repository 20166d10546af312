/* A messenger as Python sees it; _core.pyi says what each method does. */
#define PY_SSIZE_T_CLEAN
#include "messenger.h"

static MessengerBase *base_of(PyObject *self) { return (MessengerBase *)self; }

static Messenger *locked(PyObject *self)
{
    lock_links_sharing_gil();
    return &base_of(self)->messenger;
}

static PyObject *unlocked(PyObject *result)
{
    links_unlock();
    return result;
}

static PyObject *none_if(bool succeeded) { return succeeded ? Py_NewRef(Py_None) : NULL; }

/* Its life */

static PyObject *open_messenger(PyObject *object, PyObject *args)
{
    MessengerBase *self = base_of(object);
    long long table, max_message_bytes, rank, size, piece_bytes, bell;
    Py_buffer steps;
    if (!PyArg_ParseTuple(args, "LLLLLLdy*", &table, &max_message_bytes, &rank, &size, &piece_bytes,
                          &bell, &self->timeout, &steps))
        return NULL;
    self->doubling.messenger = &self->messenger;
    self->doubling.step_count = steps.len / (Py_ssize_t)sizeof(DoublingStep);
    memcpy(self->doubling.steps, steps.buf, (size_t)steps.len);
    PyBuffer_Release(&steps);
    if (!(self->kept = PyList_New(0)))
        return NULL;
    Link *link = table ? AS_POINTER(table) : &self->queue.link;
    if (table && link->version != RMACORE_LINK_VERSION)
        return PyErr_Format(PyExc_ValueError,
                            "the link's table has version %lld, and rmacore needs %d",
                            (long long)link->version, RMACORE_LINK_VERSION);
    if ((!table && !queue_link_open(&self->queue, size, max_message_bytes)) ||
        !messenger_open(&self->messenger, link, rank, size, piece_bytes))
        return PyErr_NoMemory();
    self->messenger.bell = AS_POINTER(bell);
    Py_RETURN_NONE;
}

/* With the lock. The list holds a reference, so no thread polls a link that has been collected. */
static void unlist(PyObject *self)
{
    if (unlist_messenger(&base_of(self)->messenger))
        Py_DECREF(self);
}

static PyObject *serve_peers(PyObject *self, PyObject *has_thread)
{
    Messenger *messenger = locked(self);
    unlist(self);
    if (!messenger->failure) {
        list_messenger(messenger, has_thread == Py_True);
        Py_INCREF(self);
    }
    links_unlock();
    if (has_thread == Py_True) {
        Py_BEGIN_ALLOW_THREADS
        serve_in_background();
        Py_END_ALLOW_THREADS
    }
    Py_RETURN_NONE;
}

static PyObject *halt(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    Messenger *messenger = locked(self);
    unlist(self);
    messenger_fail(messenger, "the team is broken");
    return unlocked(none_if(true));
}

static PyObject *close_step(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    return unlocked(PyBool_FromLong(messenger_close(locked(self))));
}

static PyObject *abandon(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    messenger_abandon(locked(self));
    return unlocked(none_if(true));
}

static PyObject *stop(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    Messenger *messenger = locked(self);
    unlist(self);
    return unlocked(PyBool_FromLong(messenger_stop(messenger)));
}

/* One that was never stopped is leaked: its link may be gone, or be another process's. */
static void dealloc(PyObject *self)
{
    queue_link_free(&base_of(self)->queue);
    Py_XDECREF(base_of(self)->kept);
    free_instance(self);
}

static PyObject *attach(PyObject *self, PyObject *args)
{
    int key;
    long long address;
    if (!PyArg_ParseTuple(args, "iL", &key, &address))
        return NULL;
    Messenger *messenger = locked(self);
    messenger_detach(messenger, key);
    bool attached =
        !address || messenger->failure || messenger_attach(messenger, key, AS_POINTER(address));
    return unlocked(attached ? none_if(true) : PyErr_NoMemory());
}

static PyObject *forget_counter(PyObject *self, PyObject *address)
{
    messenger_forget_counter(locked(self), PyLong_AsVoidPtr(address));
    return unlocked(none_if(true));
}

/* Operations */

static void read_code(PyObject *array, Place *place, int64_t *words)
{
    if (array != Py_None) {
        place->code = PyArray_DATA((PyArrayObject *)array);
        *words = PyArray_SIZE((PyArrayObject *)array);
    }
}

static PyObject *perform_any(PyObject *self, PyObject *args)
{
    Operation operation = {0};
    PyObject *here_code, *there_code, *digest, *owner;
    long long here, expected, done;
    int64_t unused;
    if (!PyArg_ParseTuple(args, "iLL(LOL)(iOLO)LiiKLO", &operation.kind, &operation.rank,
                          &operation.nbytes, &here, &here_code, &operation.here.start,
                          &operation.key, &there_code, &operation.there.start, &digest, &expected,
                          &operation.detail, &operation.slot, &operation.amount, &done, &owner))
        return NULL;
    operation.here.base = AS_POINTER(here);
    operation.expected = AS_POINTER(expected);
    operation.done = AS_POINTER(done);
    read_code(here_code, &operation.here, &unused);
    read_code(there_code, &operation.there, &operation.there_words);
    operation.digest = digest == Py_None ? NULL : PyBytes_AsString(digest);
    /* The arguments hold the forms and the digest, besides `owner`. */
    return none_if(perform(base_of(self), &operation, args));
}

static PyObject *send_control(PyObject *self, PyObject *args)
{
    Operation operation = {.kind = OPERATION_CONTROL, .here_words = 3, .slot = NO_SLOT};
    if (!PyArg_ParseTuple(args, "Liiy#", &operation.rank, &operation.detail, &operation.key,
                          &operation.here.base, &operation.nbytes))
        return NULL;
    const int64_t run[] = {0, NODE_RUN, operation.nbytes};
    operation.here.code = run;
    return unlocked(PyLong_FromUnsignedLongLong(messenger_submit(locked(self), &operation)));
}

static PyObject *take_control(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    Control *control = messenger_take_control(locked(self));
    links_unlock();
    if (!control)
        Py_RETURN_NONE;
    PyObject *taken = Py_BuildValue("iiiy#", control->topic, control->number, control->sender,
                                    control->data, (Py_ssize_t)control->nbytes);
    free(control);
    return taken;
}

static PyObject *ask_for_report(PyObject *self, PyObject *rank)
{
    Operation question = {.kind = OPERATION_READ, .rank = PyLong_AsLongLong(rank), .slot = NO_SLOT};
    return unlocked(PyLong_FromUnsignedLongLong(messenger_submit(locked(self), &question)));
}

static PyObject *has_reached(PyObject *self, PyObject *args)
{
    long long rank;
    unsigned long long ticket;
    int stage;
    if (!PyArg_ParseTuple(args, "LKi", &rank, &ticket, &stage))
        return NULL;
    bool reached = messenger_has_reached(locked(self), rank, ticket, (Stage)stage);
    return unlocked(PyBool_FromLong(reached));
}

static PyObject *flush(PyObject *self, PyObject *rank)
{
    return none_if(flush_natively(base_of(self), PyLong_AsLongLong(rank)));
}

static PyObject *unflushed(PyObject *self, PyObject *rank)
{
    int64_t late = messenger_unflushed(locked(self), PyLong_AsLongLong(rank));
    return unlocked(PyLong_FromLongLong(late));
}

static PyObject *settle(PyObject *self, PyObject *rank)
{
    return unlocked(PyBool_FromLong(messenger_settle(locked(self), PyLong_AsLongLong(rank))));
}

static PyObject *poll_once(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    bool moved;
    Py_BEGIN_ALLOW_THREADS
    links_lock();
    moved = poll_messenger(&base_of(self)->messenger);
    links_unlock();
    Py_END_ALLOW_THREADS
    release_kept(base_of(self));
    return PyBool_FromLong(moved);
}

/* Rounds */

static PyObject *begin_round(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    count_round(base_of(self));
    return PyLong_FromLong(base_of(self)->doubling.number);
}

static PyObject *combine(PyObject *self, PyObject *args)
{
    const char *data;
    Py_ssize_t nbytes;
    int joins;
    if (!PyArg_ParseTuple(args, "y#p", &data, &nbytes, &joins))
        return NULL;
    Control *all = combine_between_nodes(base_of(self), data, nbytes, joins);
    PyObject *bytes = all ? PyBytes_FromStringAndSize(all->data, all->nbytes) : NULL;
    free(all);
    return bytes;
}

static PyObject *advance_round(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    lock_links_sharing_gil();
    return unlocked(PyBool_FromLong(doubling_advance(&base_of(self)->doubling)));
}

/* A link that is written in Python */

static PyObject *take_outgoing(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    lock_links_sharing_gil();
    QueuedMessage *message = queue_link_take(&base_of(self)->queue);
    links_unlock();
    if (!message)
        Py_RETURN_NONE;
    PyObject *taken =
        Py_BuildValue("Ly#", (long long)message->rank, message->data, (Py_ssize_t)message->nbytes);
    free(message);
    return taken;
}

static PyObject *note_sent(PyObject *self, PyObject *rank)
{
    lock_links_sharing_gil();
    base_of(self)->queue.left[PyLong_AsLongLong(rank)]++;
    return unlocked(none_if(true));
}

static PyObject *deliver(PyObject *self, PyObject *message)
{
    Py_buffer view;
    if (PyObject_GetBuffer(message, &view, PyBUF_SIMPLE) < 0)
        return NULL;
    Messenger *messenger = locked(self);
    base_of(self)->queue.arrived = view.buf;
    poll_messenger(messenger);
    base_of(self)->queue.arrived = NULL;
    links_unlock();
    PyBuffer_Release(&view);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"_open", open_messenger, METH_VARARGS, NULL},
    {"_serve_peers", serve_peers, METH_O, NULL},
    {"_halt", halt, METH_NOARGS, NULL},
    {"_close_step", close_step, METH_NOARGS, NULL},
    {"_abandon", abandon, METH_NOARGS, NULL},
    {"_stop", stop, METH_NOARGS, NULL},
    {"_attach", attach, METH_VARARGS, NULL},
    {"forget_counter", forget_counter, METH_O, NULL},
    {"_perform", perform_any, METH_VARARGS, NULL},
    {"send_control", send_control, METH_VARARGS, NULL},
    {"_take_control", take_control, METH_NOARGS, NULL},
    {"ask_for_report", ask_for_report, METH_O, NULL},
    {"has_reached", has_reached, METH_VARARGS, NULL},
    {"flush", flush, METH_O, NULL},
    {"_unflushed", unflushed, METH_O, NULL},
    {"settle", settle, METH_O, NULL},
    {"_poll_once", poll_once, METH_NOARGS, NULL},
    {"begin_round", begin_round, METH_NOARGS, NULL},
    {"combine", combine, METH_VARARGS, NULL},
    {"_advance_round", advance_round, METH_NOARGS, NULL},
    {"_take_outgoing", take_outgoing, METH_NOARGS, NULL},
    {"_note_sent", note_sent, METH_O, NULL},
    {"_deliver", deliver, METH_O, NULL},
    {0},
};

#define FIELD(name) offsetof(MessengerBase, name)

static PyMemberDef members[] = {
    {"counters_address", T_LONGLONG, FIELD(messenger.counters), 0, NULL},
    {"inline_words", T_LONGLONG, FIELD(messenger.inline_words), READONLY, NULL},
    {"rounds", T_INT, FIELD(doubling.number), READONLY, NULL},
    {"_lost", T_LONGLONG, FIELD(messenger.lost), READONLY, NULL},
    {"_stopped_by", T_STRING, FIELD(messenger.failure), READONLY, NULL},
    {"_kept", T_OBJECT, FIELD(kept), READONLY, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, dealloc},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {0},
};

PyType_Spec messenger_spec = {"rmacore._native._core.MessengerBase", sizeof(MessengerBase), 0,
                              Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};

/* The lock, as a context manager */

static PyObject *enter(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(ignored))
{
    lock_links_sharing_gil();
    Py_RETURN_NONE;
}

static PyObject *leave(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(ignored))
{
    return unlocked(none_if(true));
}

static PyMethodDef lock_methods[] = {
    {"__enter__", enter, METH_NOARGS, NULL},
    {"__exit__", leave, METH_VARARGS, NULL},
    {0},
};

static PyType_Slot lock_slots[] = {{Py_tp_methods, lock_methods}, {0}};

PyType_Spec link_lock_spec = {"rmacore._native._core.LinkLock", sizeof(PyObject), 0,
                              Py_TPFLAGS_DEFAULT, lock_slots};
