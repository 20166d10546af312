/* The base of the class in rmacore/_team/calls.py, and its barrier. */
#include "rounds.h"

#include <string.h>

static bool is_set(PyObject *field) { return field && field != Py_None; }

bool begin_call(CallsBase *self)
{
    if (!self->mailboxes || self->caller || is_set(self->closed_because) || is_set(self->lost_peer))
        return false;
    self->caller = PyThread_get_thread_ident();
    self->calls_begun++;
    return true;
}

bool meet(CallsBase *self, int64_t length)
{
    Mailboxes *all = &self->mailboxes->all;
    mailboxes_announce(all, length);
    if (meet_for_one_slice(all, self->timeout))
        return true;
    PyObject *met = PyObject_CallMethod((PyObject *)self, "_meet_slowly", NULL);
    Py_XDECREF(met);
    return met != NULL;
}

bool heads_are_alike(const Mailboxes *all)
{
    for (int64_t rank = 1; rank < all->size; rank++)
        if (memcmp(posted_record(all, rank), posted_record(all, 0), sizeof(RecordHead)))
            return false;
    return true;
}

PyObject *merged_posts(const Mailboxes *all)
{
    return merged_record(posted_record, all, all->size, all->size);
}

static PyObject *barrier_natively(PyObject *object, PyObject *slowly)
{
    CallsBase *self = (CallsBase *)object;
    if (!begin_call(self))
        return PyObject_CallNoArgs(slowly);
    Mailboxes *all = &self->mailboxes->all;
    memcpy(next_post(all), PyBytes_AsString(self->barrier_record), sizeof(RecordHead));
    PyObject *result = NULL;
    if (meet(self, sizeof(RecordHead)))
        result = heads_are_alike(all) ? Py_NewRef(Py_None)
                                      : PyObject_CallFunction(slowly, "N", merged_posts(all));
    end_call(self);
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
    {"barrier_natively", barrier_natively, METH_O, NULL},
    {"allreduce_natively", AS_METHOD(allreduce_natively), METH_FASTCALL, NULL},
    {"broadcast_by_post", AS_METHOD(broadcast_by_post), METH_FASTCALL, NULL},
    {"alltoallv_by_post", AS_METHOD(alltoallv_by_post), METH_FASTCALL, NULL},
    {"gather_by_post", AS_METHOD(gather_by_post), METH_FASTCALL, NULL},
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
