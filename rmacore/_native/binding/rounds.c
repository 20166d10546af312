/* A barrier or a small allreduce of mapped ranks, made in one call. It is the base of
 * rmacore/_team/calls.py's class, whose way these calls go on if they do not end in one slice. */
#include "binding.h"

#include <string.h>

typedef struct {
    PyObject_HEAD
    PyObject *closed_because, *lost_peer;
    unsigned long caller, calls_begun;
    MailboxesObject *mailboxes; /* NULL unless they join the whole team */
    double timeout;
    PyObject *barrier_record, *allreduce_record;
} CallsBase;

static bool is_set(PyObject *field) { return field && field != Py_None; }

static bool may_begin(const CallsBase *self)
{
    return self->mailboxes && !self->caller && !is_set(self->closed_because) &&
           !is_set(self->lost_peer);
}

/* Posts the record, and keeps other threads out until `caller` is cleared. Whether all have met. */
static bool begin_call(CallsBase *self, PyObject *record)
{
    Mailboxes *all = &self->mailboxes->all;
    self->caller = PyThread_get_thread_ident();
    self->calls_begun++;
    mailboxes_post(all, PyBytes_AsString(record), Py_SIZE(record));
    return meet_for_one_slice(all, self->timeout);
}

/* `args` are the slow way and its arguments. */
static PyObject *call_slowly(PyObject *const *args, Py_ssize_t count)
{
    return count == 1 ? PyObject_CallNoArgs(args[0])
                      : PyObject_CallFunctionObjArgs(args[0], args[1], args[2], args[3], NULL);
}

static PyObject *end_slowly(CallsBase *self, PyObject *const *args, Py_ssize_t count)
{
    self->mailboxes->posted_early = true;
    return call_slowly(args, count);
}

static bool all_posted(const Mailboxes *all, PyObject *record)
{
    for (int64_t rank = 0; rank < all->size; rank++)
        if (memcmp(posted_record(all, rank), PyBytes_AsString(record), sizeof(RecordHead)))
            return false;
    return true;
}

static PyObject *barrier(PyObject *object, PyObject *slowly)
{
    CallsBase *self = (CallsBase *)object;
    if (!may_begin(self))
        return call_slowly(&slowly, 1);
    bool met = begin_call(self, self->barrier_record) &&
               all_posted(&self->mailboxes->all, self->barrier_record);
    PyObject *result = met ? Py_NewRef(Py_None) : end_slowly(self, &slowly, 1);
    self->caller = 0;
    return result;
}

static PyObject *merged_value(const Mailboxes *all, PyObject *value, PyObject *out)
{
    PyObject *merged = merged_record(posted_record, all, all->size, all->size);
    PyObject *result = merged ? reduced_value(merged, value, out, all->size) : NULL;
    Py_XDECREF(merged);
    return result;
}

static PyObject *allreduce(PyObject *object, PyObject *const *args, Py_ssize_t count)
{
    enum { SLOWLY, VALUE, OP, OUT };
    CallsBase *self = (CallsBase *)object;
    if (!self->mailboxes)
        return call_slowly(args, count);
    const Mailboxes *all = &self->mailboxes->all;
    /* First, since copying a strided array may let another thread run. */
    PyObject *record =
        record_of_value(self->allreduce_record, all->rank, args[VALUE], args[OP], args[OUT]);
    if (!record)
        return NULL;
    if (record == Py_None || !may_begin(self)) {
        Py_DECREF(record);
        return call_slowly(args, count);
    }
    bool met = begin_call(self, record);
    Py_DECREF(record);
    PyObject *result = met ? merged_value(all, args[VALUE], args[OUT]) : Py_NewRef(Py_None);
    if (result == Py_None) {
        Py_DECREF(result);
        result = end_slowly(self, args, count);
    }
    self->caller = 0;
    return result;
}

static PyObject *use_mailboxes(PyObject *object, PyObject *args)
{
    CallsBase *self = (CallsBase *)object;
    PyObject *mailboxes, *barrier_record, *allreduce_record;
    if (!PyArg_ParseTuple(args, "OdSS", &mailboxes, &self->timeout, &barrier_record,
                          &allreduce_record))
        return NULL;
    self->mailboxes = (MailboxesObject *)Py_NewRef(mailboxes);
    self->barrier_record = Py_NewRef(barrier_record);
    self->allreduce_record = Py_NewRef(allreduce_record);
    Py_RETURN_NONE;
}

static void calls_dealloc(PyObject *object)
{
    CallsBase *self = (CallsBase *)object;
    Py_XDECREF(self->closed_because);
    Py_XDECREF(self->lost_peer);
    Py_XDECREF((PyObject *)self->mailboxes);
    Py_XDECREF(self->barrier_record);
    Py_XDECREF(self->allreduce_record);
    free_instance(object);
}

static PyMethodDef methods[] = {
    {"barrier_natively", barrier, METH_O, NULL},
    {"allreduce_natively", AS_METHOD(allreduce), METH_FASTCALL, NULL},
    {"_use_mailboxes", use_mailboxes, METH_VARARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"closed_because", T_OBJECT_EX, offsetof(CallsBase, closed_because), 0, NULL},
    {"_lost_peer", T_OBJECT_EX, offsetof(CallsBase, lost_peer), 0, NULL},
    {"caller", T_ULONG, offsetof(CallsBase, caller), 0, NULL},
    {"calls_begun", T_ULONG, offsetof(CallsBase, calls_begun), 0, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, calls_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {0},
};

PyType_Spec calls_spec = {"rmacore._native._core.CallsBase", sizeof(CallsBase), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
