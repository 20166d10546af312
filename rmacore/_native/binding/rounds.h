/* Collective calls that end with their first round: at the mailboxes, and then between nodes. */
#pragma once

#include "messenger.h"

#include "engine/mailboxes.h"

typedef struct {
    PyObject_HEAD
    Mailboxes all;
    PyObject *memory;
} MailboxesObject;

bool meet_for_one_slice(const Mailboxes *all, double seconds);
const char *posted_record(const void *all, int64_t rank);

typedef struct {
    PyObject_HEAD
    PyObject *closed_because, *lost_peer;
    unsigned long caller, calls_begun;
    MailboxesObject *mailboxes; /* those of this rank's node; NULL unless the engine makes rounds */
    MessengerBase *messenger;   /* NULL if the node is the whole team */
    double timeout;
    PyObject *barrier_record, *allreduce_record;
} CallsBase;

/* Keeps other threads out until the call ends. False if Python must make the call, or refuse it. */
bool begin_call(CallsBase *self);
static inline void end_call(CallsBase *self) { self->caller = 0; }

/* Posts what was written at next_post(), and waits for every rank's. False on an error. */
bool meet(CallsBase *self, int64_t length);
bool heads_are_alike(const Mailboxes *all);
PyObject *merged_posts(const Mailboxes *all);
/* A whole round of a team that spans nodes, for the record at next_post(). Gives the merge. */
PyObject *merged_across_nodes(CallsBase *self, int64_t length);

/* Each makes the whole call if it can. If not, it leaves it to the group's `barrier` or the team's
 * `_allreduce`, with the merged record if it has made the first round. */
PyObject *barrier_natively(CallsBase *self);
PyObject *allreduce_natively(CallsBase *self, PyObject *team, PyObject *const *args);

PyObject *broadcast_by_post(PyObject *self, PyObject *const *args, Py_ssize_t count);
PyObject *alltoallv_by_post(PyObject *self, PyObject *const *args, Py_ssize_t count);
PyObject *gather_by_post(PyObject *self, PyObject *const *args, Py_ssize_t count);
