/* One rank's side of the meetings at a node's mailboxes. */
#include "rounds.h"

static Mailboxes *mailboxes_of(PyObject *self) { return &((MailboxesObject *)self)->all; }

static PyObject *mailboxes_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    PyObject *memory;
    long long rank, size, boxes, box_step, bells, bell_step;
    if (!PyArg_ParseTuple(args, "OLLLLLL", &memory, &rank, &size, &boxes, &box_step, &bells,
                          &bell_step))
        return NULL;
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self) {
        ((MailboxesObject *)self)->memory = Py_NewRef(memory);
        *mailboxes_of(self) =
            (Mailboxes){rank, size, AS_POINTER(boxes), AS_POINTER(bells), box_step, bell_step, 0};
    }
    return self;
}

static void mailboxes_dealloc(PyObject *self)
{
    Py_DECREF(((MailboxesObject *)self)->memory);
    free_instance(self);
}

bool meet_for_one_slice(const Mailboxes *all, double seconds)
{
    seconds = one_slice(seconds);
    if (seconds > 0 && mailboxes_wait_briefly(all))
        return true;
    bool met;
    Py_BEGIN_ALLOW_THREADS
    met = mailboxes_wait(all, seconds);
    Py_END_ALLOW_THREADS
    return met;
}

static PyObject *post(PyObject *self, PyObject *data)
{
    Py_buffer view;
    if (PyObject_GetBuffer(data, &view, PyBUF_SIMPLE) < 0)
        return NULL;
    mailboxes_post(mailboxes_of(self), view.buf, view.len);
    PyBuffer_Release(&view);
    Py_RETURN_NONE;
}

static PyObject *have_met(PyObject *self, PyObject *timeout)
{
    double seconds = PyFloat_AsDouble(timeout);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(meet_for_one_slice(mailboxes_of(self), seconds));
}

static PyObject *read_box(PyObject *self, PyObject *args)
{
    long long rank, start, end;
    if (!PyArg_ParseTuple(args, "LLL", &rank, &start, &end))
        return NULL;
    const Mailbox *box = mailbox_of(mailboxes_of(self), rank);
    end = min64(end, min64(box->length, mailbox_room(mailboxes_of(self))));
    return Py_BuildValue("NL", PyBytes_FromStringAndSize(box->data + start, end - start),
                         (long long)box->length);
}

static PyObject *collect(PyObject *self, PyObject *timeout)
{
    const Mailboxes *all = mailboxes_of(self);
    double seconds = PyFloat_AsDouble(timeout);
    if (seconds < 0 && PyErr_Occurred())
        return NULL;
    if (!meet_for_one_slice(all, seconds))
        Py_RETURN_NONE;
    for (int64_t rank = 0; rank < all->size; rank++)
        if (mailbox_of(all, rank)->length > mailbox_room(all))
            Py_RETURN_NONE;
    PyObject *contents = PyList_New(all->size);
    for (int64_t rank = 0; contents && rank < all->size; rank++) {
        const Mailbox *box = mailbox_of(all, rank);
        PyObject *data = PyBytes_FromStringAndSize(box->data, box->length);
        if (!data || PyList_SetItem(contents, rank, data) < 0)
            Py_CLEAR(contents);
    }
    return contents;
}

const char *posted_record(const void *all, int64_t rank)
{
    return mailbox_of(all, rank)->data;
}

static PyObject *merge(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    enum { TIMEOUT, SIZE };
    (void)count;
    const Mailboxes *all = mailboxes_of(self);
    double seconds = PyFloat_AsDouble(args[TIMEOUT]);
    if (seconds < 0 && PyErr_Occurred())
        return NULL;
    if (!meet_for_one_slice(all, seconds))
        Py_RETURN_NONE;
    return merged_record(posted_record, all, all->size, PyLong_AsLongLong(args[SIZE]));
}

static PyObject *count_meetings(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    return PyLong_FromUnsignedLongLong(mailboxes_of(self)->meetings);
}

static PyMethodDef methods[] = {
    {"count_meetings", count_meetings, METH_NOARGS, NULL},
    {"merge", AS_METHOD(merge), METH_FASTCALL, NULL},
    {"post", post, METH_O, NULL},
    {"have_met", have_met, METH_O, NULL},
    {"read", read_box, METH_VARARGS, NULL},
    {"collect", collect, METH_O, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, mailboxes_new},
    {Py_tp_dealloc, mailboxes_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec mailboxes_spec = {"rmacore._native._core.Mailboxes", sizeof(MailboxesObject), 0,
                              Py_TPFLAGS_DEFAULT, slots};
