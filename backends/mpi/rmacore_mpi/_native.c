/* The link over MPI's two-sided calls. It needs no mpi.h: _link.py finds the library's functions
 * and handles, and makes the ring of persistent receives. */
#include <Python.h>

#include <string.h>

#include "engine/cluster/link.h"

#define MOST_RING 16

/* An int in MPICH's family, and a pointer in Open MPI and the standard ABI. */
typedef union {
    int number;
    void *pointer;
    LinkRequest bits;
} Handle;

/* More than any library's MPI_Status. Their values for ignoring one differ. */
typedef struct {
    int64_t words[8];
} Status;

typedef void (*Function)(void);

typedef struct {
    Link link;
    /* The 64-bit words that Python gives. */
    struct {
        Function isend, irecv, test, start, cancel, request_free;
        int64_t has_pointers;
        Handle comm, byte;
        int64_t ring_size;
        struct {
            Handle request;
            const char *buffer;
        } ring[MOST_RING];
    } given;
    int64_t front; /* the oldest receive */
    bool is_lent;  /* it has ended, and its message is being read */
} MpiLink;

static bool check(MpiLink *mpi, int error)
{
    if (error && !mpi->link.failure)
        mpi->link.failure = "a call of MPI's failed";
    return !error;
}

static bool test(MpiLink *mpi, Handle *request)
{
    int ended = 0;
    Status status;
    typedef int (*Test)(Handle *, int *, Status *);
    return check(mpi, ((Test)mpi->given.test)(request, &ended, &status)) && ended;
}

static void call(MpiLink *mpi, Function function, Handle *request)
{
    check(mpi, ((int (*)(Handle *))function)(request));
}

/* MPI_Isend or MPI_Irecv. A channel is a tag. */
static LinkRequest begin(MpiLink *mpi, Function function, const void *data, int64_t nbytes,
                         int64_t rank, LinkChannel channel)
{
    typedef int (*WithNumbers)(const void *, int, int, int, int, int, Handle *);
    typedef int (*WithPointers)(const void *, int, void *, int, int, void *, Handle *);
    Handle request = {.bits = 0}, comm = mpi->given.comm, byte = mpi->given.byte;
    int count = (int)nbytes, peer = (int)rank, tag = (int)channel;
    int error =
        mpi->given.has_pointers
            ? ((WithPointers)function)(data, count, byte.pointer, peer, tag, comm.pointer, &request)
            : ((WithNumbers)function)(data, count, byte.number, peer, tag, comm.number, &request);
    return check(mpi, error) && !test(mpi, &request) ? request.bits : 0;
}

static LinkRequest send_to(Link *link, int64_t rank, LinkChannel channel, const char *data,
                           int64_t nbytes)
{
    return begin((MpiLink *)link, ((MpiLink *)link)->given.isend, data, nbytes, rank, channel);
}

static LinkRequest receive_into(Link *link, int64_t rank, LinkChannel channel, char *data,
                                int64_t nbytes)
{
    return begin((MpiLink *)link, ((MpiLink *)link)->given.irecv, data, nbytes, rank, channel);
}

/* Receives are matched in the order of their starts, so the ring keeps each sender's order. */
static const char *receive(Link *link)
{
    MpiLink *mpi = (MpiLink *)link;
    if (mpi->is_lent) {
        call(mpi, mpi->given.start, &mpi->given.ring[mpi->front].request);
        mpi->front = (mpi->front + 1) % mpi->given.ring_size;
    }
    mpi->is_lent = test(mpi, &mpi->given.ring[mpi->front].request);
    return mpi->is_lent ? mpi->given.ring[mpi->front].buffer : NULL;
}

static bool has_ended(Link *link, LinkRequest request)
{
    return test((MpiLink *)link, &(Handle){.bits = request});
}

static void give_up(Link *link, LinkRequest bits, bool is_receive)
{
    MpiLink *mpi = (MpiLink *)link;
    Handle request = {.bits = bits};
    if (is_receive)
        call(mpi, mpi->given.cancel, &request);
    call(mpi, mpi->given.request_free, &request);
}

static PyObject *make_link(PyObject *Py_UNUSED(module), PyObject *args)
{
    long long max_message_bytes;
    Py_buffer words;
    if (!PyArg_ParseTuple(args, "Ly*", &max_message_bytes, &words))
        return NULL;
    MpiLink mpi = {{RMACORE_LINK_VERSION, max_message_bytes, NULL, -1,
                    send_to, receive, receive_into, has_ended, give_up}};
    bool fits = (size_t)words.len <= sizeof mpi.given;
    if (fits)
        memcpy(&mpi.given, words.buf, (size_t)words.len);
    PyBuffer_Release(&words);
    return fits ? PyByteArray_FromStringAndSize((const char *)&mpi, sizeof mpi)
                : PyErr_Format(PyExc_ValueError, "a ring has at most %d receives", MOST_RING);
}

PyMODINIT_FUNC PyInit__native(void)
{
    static PyMethodDef functions[] = {{"make_link", make_link, METH_VARARGS, NULL}, {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "rmacore_mpi._native",
                                     .m_size = -1, .m_methods = functions};
    return PyModule_Create(&definition);
}
