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

static PyObject *merged_among_leaders(CallsBase *self, const char *record, int64_t length)
{
    Control *all = combine_between_nodes(self->messenger, record, length, false);
    PyObject *merged = all ? PyBytes_FromStringAndSize(all->data, all->nbytes) : NULL;
    free(all);
    return merged;
}

/* Its meetings are those of `merge` in rmacore/toolkit/_cluster/collectives.py. */
PyObject *merged_across_nodes(CallsBase *self, int64_t length)
{
    Mailboxes *node = &self->mailboxes->all;
    count_round(self->messenger);
    if (node->size == 1)
        return merged_among_leaders(self, next_post(node), length);
    if (!meet(self, length))
        return NULL;
    length = 0;
    if (node->rank == 0) {
        int64_t team_size = self->messenger->messenger.size;
        PyObject *own = merged_record(posted_record, node, node->size, team_size);
        PyObject *all =
            own ? merged_among_leaders(self, PyBytes_AsString(own), Py_SIZE(own)) : NULL;
        Py_XDECREF(own);
        if (!all)
            return NULL;
        memcpy(next_post(node), PyBytes_AsString(all), (size_t)(length = Py_SIZE(all)));
        Py_DECREF(all);
    }
    if (!meet(self, length))
        return NULL;
    return PyBytes_FromStringAndSize(posted_record(node, 0), mailbox_of(node, 0)->length);
}

static PyObject *barrier_across_nodes(CallsBase *self)
{
    PyObject *merged = flush_natively(self->messenger, ANY_RANK)
                           ? merged_across_nodes(self, sizeof(RecordHead))
                           : NULL;
    if (!merged)
        return NULL;
    PyObject *result =
        memcmp(PyBytes_AsString(merged), PyBytes_AsString(self->barrier_record), sizeof(RecordHead))
            ? PyObject_CallMethod((PyObject *)self, "barrier", "O", merged)
            : Py_NewRef(Py_None);
    Py_DECREF(merged);
    return result;
}

PyObject *barrier_natively(CallsBase *self)
{
    PyObject *group = (PyObject *)self;
    if (!begin_call(self))
        return PyObject_CallMethod(group, "barrier", NULL);
    Mailboxes *all = &self->mailboxes->all;
    memcpy(next_post(all), PyBytes_AsString(self->barrier_record), sizeof(RecordHead));
    PyObject *result = NULL;
    if (self->messenger)
        result = barrier_across_nodes(self);
    else if (meet(self, sizeof(RecordHead)))
        result = heads_are_alike(all)
                     ? Py_NewRef(Py_None)
                     : PyObject_CallMethod(group, "barrier", "N", merged_posts(all));
    end_call(self);
    return result;
}

static PyObject *use_mailboxes(PyObject *object, PyObject *args)
{
    CallsBase *self = (CallsBase *)object;
    PyObject *mailboxes, *barrier_record, *allreduce_record;
    long long messenger;
    if (!PyArg_ParseTuple(args, "OLdSS", &mailboxes, &messenger, &self->timeout, &barrier_record,
                          &allreduce_record))
        return NULL;
    self->messenger = AS_POINTER(messenger);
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
