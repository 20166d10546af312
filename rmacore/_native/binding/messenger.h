/* The base of the class in rmacore/toolkit/_cluster/messenger.py, and whole calls by way of it. */
#pragma once

#include "binding.h"

#include <stdlib.h>
#include <string.h>

#include "engine/cluster/doubling.h"
#include "engine/cluster/polling.h"
#include "engine/cluster/queue_link.h"

struct MessengerBase {
    PyObject_HEAD
    Messenger messenger;
    Doubling doubling;
    QueueLink queue; /* in use if the link is written in Python */
    double timeout;
    /* Tuples of a rank, a ticket, and what must stay until that operation has ended. */
    PyObject *kept;
};

/* A thread that has the lock may want the GIL, so none may wait for the lock with it. */
static inline void lock_links_sharing_gil(void)
{
    if (!links_try_lock()) {
        Py_BEGIN_ALLOW_THREADS
        links_lock();
        Py_END_ALLOW_THREADS
    }
}

/* These need the GIL, and return false on an error. */

bool serve_once(MessengerBase *self);
/* A wait of at most one slice. */
bool poll_for_one_slice(MessengerBase *self, Test is_over, void *context, double seconds);
bool poll_for_counter(MessengerBase *self, Counter *counter, uint64_t value, double seconds);
/* The whole of an operation or, if it has a `done` counter, its beginning. `owner` holds what the
 * operation refers to. */
bool perform(MessengerBase *self, const Operation *operation, PyObject *owner);
bool flush_natively(MessengerBase *self, int64_t rank);
/* The part of a round that is between nodes. It is counted on a rank that is no leader, too. */
void count_round(MessengerBase *self);
Control *combine_between_nodes(MessengerBase *self, const char *data, int64_t nbytes, bool joins);
/* Lets go of what the operations that have ended referred to. */
void release_kept(MessengerBase *self);
