/* Flag.wait and Flag.add, each in one native call where the engine can reach the counter. */
#include "messenger.h"

#include "engine/cluster/polling.h"

PyObject *flag_wait_names[3];

/* A plain number that is not negative, else -1. */
static double read_timeout(const FlagBase *flag, PyObject *timeout)
{
    if (timeout == Py_None)
        return flag->timeout;
    double seconds = PyFloat_CheckExact(timeout)  ? PyFloat_AsDouble(timeout)
                     : PyLong_CheckExact(timeout) ? PyLong_AsDouble(timeout)
                                                  : -1;
    if (seconds >= 0)
        return seconds;
    PyErr_Clear();
    return -1;
}

/* On a plugin this is on the path of every message, so it spares Python the checks. */
static PyObject *wait_in_python(PyObject *self, PyObject *value, double timeout)
{
    static PyObject *name;
    if (!name && !(name = PyUnicode_InternFromString("_wait_checked")))
        return NULL;
    PyObject *limit = PyFloat_FromDouble(timeout);
    PyObject *result = limit ? PyObject_CallMethodObjArgs(self, name, value, limit, NULL) : NULL;
    Py_XDECREF(limit);
    return result;
}

static PyObject *flag_wait(PyObject *self, PyObject *const *args, Py_ssize_t count,
                           PyObject *keywords)
{
    enum { VALUE, TIMEOUT, STREAM, TOTAL };
    FlagBase *flag = (FlagBase *)self;
    PyObject *given[TOTAL];
    if (!flag->table || !parse_quickly(args, count, keywords, flag_wait_names, TOTAL, given) ||
        given[STREAM] != Py_None || !PyLong_CheckExact(given[VALUE]))
        return fall_back(self, "_wait", args, count, keywords);

    int overflow;
    long long value = PyLong_AsLongLongAndOverflow(given[VALUE], &overflow);
    double timeout = read_timeout(flag, given[TIMEOUT]);
    MappedCounter own = flag_counter(flag, flag->rank);
    if (value < 0 || timeout < 0)
        return fall_back(self, "_wait", args, count, keywords);
    if (!own.counter || python_servers)
        return wait_in_python(self, given[VALUE], timeout);

    /* Reading the counter takes its cache line from a sender that is ahead, and slows it. */
    if (!flag->messenger && value <= flag->seen) {
        poll_now_and_then();
        Py_RETURN_NONE;
    }
    if (!flag->messenger && wait_briefly(own.counter, (uint64_t)value)) {
        flag->seen = (long long)atomic_load(own.counter);
        Py_RETURN_NONE;
    }
    double slice = one_slice(timeout);
    bool reached;
    if (flag->messenger) {
        reached = poll_for_counter(flag->messenger, own.counter, (uint64_t)value, slice);
    } else {
        Py_BEGIN_ALLOW_THREADS
        reached = wait_for_counter(own.counter, (uint64_t)value, own.bell, slice);
        Py_END_ALLOW_THREADS
    }
    /* Another thread may have closed the flag, and its slot may be the next flag's by now. */
    if (reached && flag->table)
        Py_RETURN_NONE;
    return PyObject_CallMethod(self, "_wait_on", "Ldd", value, timeout, slice);
}

/* A plain integer that is not negative, else -1. */
static long long read_count(PyObject *number)
{
    int overflow;
    return PyLong_CheckExact(number) ? PyLong_AsLongLongAndOverflow(number, &overflow) : -1;
}

static PyObject *flag_add(PyObject *self, PyObject *const *args, Py_ssize_t count,
                          PyObject *keywords)
{
    const FlagBase *flag = (FlagBase *)self;
    if (flag->table && flag->adds_natively && count <= 1 && keywords && Py_SIZE(keywords) == 1 &&
        !PyUnicode_CompareWithASCIIString(PyTuple_GetItem(keywords, 0), "rank")) {
        long long amount = count ? read_count(args[0]) : 1;
        long long rank = read_count(args[count]);
        MappedCounter theirs = flag_counter(flag, rank);
        if (amount >= 0 && theirs.counter) {
            counter_add(theirs.counter, (uint64_t)amount, theirs.bell);
            Py_RETURN_NONE;
        }
        if (amount >= 0 && flag->messenger && 0 <= rank && rank < flag->rows) {
            Operation signal = {.kind = OPERATION_WRITE, .rank = rank, .amount = (uint64_t)amount,
                                .slot = (int32_t)(flag->offset / COUNTER_BYTES)};
            return perform(flag->messenger, &signal, Py_None) ? Py_NewRef(Py_None) : NULL;
        }
    }
    return fall_back(self, "_add", args, count, keywords);
}

PyDoc_STRVAR(flag_add_doc,
             "add($self, /, n=1, *, rank, stream=None)\n--\n\n"
             "Adds ``n`` on ``rank``, after what this thread, or the stream, sent there before.");

PyDoc_STRVAR(flag_wait_doc,
             "wait($self, /, n, *, timeout=None, stream=None)\n--\n\n"
             "Waits until this rank's value is at least ``n``. It consumes nothing.\n\n"
             "On return, the data of every put that was counted is visible. With ``stream``, the\n"
             "stream waits and the call returns at once. Raises ``WaitTimeout``, after which it\n"
             "may be tried again, or ``PeerError``.");

static PyMethodDef methods[] = {
    {"add", AS_METHOD(flag_add), METH_FASTCALL | METH_KEYWORDS, flag_add_doc},
    {"wait", AS_METHOD(flag_wait), METH_FASTCALL | METH_KEYWORDS, flag_wait_doc},
    {0},
};

static PyMemberDef members[] = {
    {"_team_number", T_LONGLONG, offsetof(FlagBase, team), 0, NULL},
    {"_rank", T_LONGLONG, offsetof(FlagBase, rank), 0, NULL},
    {"_table_address", T_LONGLONG, offsetof(FlagBase, table), 0, NULL},
    {"_first_rank", T_LONGLONG, offsetof(FlagBase, first), 0, NULL},
    {"_table_rows", T_LONGLONG, offsetof(FlagBase, rows), 0, NULL},
    {"_counter_offset", T_LONGLONG, offsetof(FlagBase, offset), 0, NULL},
    {"_adds_natively", T_BOOL, offsetof(FlagBase, adds_natively), 0, NULL},
    {"_messenger_address", T_LONGLONG, offsetof(FlagBase, messenger), 0, NULL},
    {"_default_timeout", T_DOUBLE, offsetof(FlagBase, timeout), 0, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_methods, methods}, {Py_tp_members, members}, {0}};

PyType_Spec flag_spec = {"rmacore._native._core.FlagBase", sizeof(FlagBase), 0,
                         Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
