/* Agreement records as bytes objects. */
#include "binding.h"

#define STACK_BYTES 1024
#define STACK_RECORDS 64

/* Where a record is built before it is copied into an object of its exact length. */
static char *take_room(char *on_stack, int64_t nbytes)
{
    return nbytes <= STACK_BYTES ? on_stack : PyMem_Malloc((size_t)nbytes);
}

static PyObject *bytes_from_room(char *room, const char *on_stack, int64_t length)
{
    PyObject *bytes = length < 0 ? PyErr_NoMemory() : PyBytes_FromStringAndSize(room, length);
    if (room != on_stack)
        PyMem_Free(room);
    return bytes;
}

PyObject *new_record(RecordHead head, int64_t rank, const void *value)
{
    char on_stack[STACK_BYTES], *room = take_room(on_stack, RECORD_BYTES(head.nbytes));
    return bytes_from_room(room, on_stack, room ? record_write(room, head, rank, value) : -1);
}

PyObject *merged_record(RecordAt record_at, const void *source, int64_t count, int64_t size)
{
    const char *few[STACK_RECORDS];
    const char **records = count <= STACK_RECORDS ? few : PyMem_Malloc((size_t)count * sizeof *few);
    if (!records)
        return PyErr_NoMemory();
    int64_t total = 0, found = 0;
    for (; found < count && (records[found] = record_at(source, found)); found++)
        total += record_length(records[found], size);
    PyObject *merged = NULL;
    if (found == count) {
        char on_stack[STACK_BYTES], *room = take_room(on_stack, total);
        int64_t length = room ? records_merge(room, records, count, size) : -1;
        merged = bytes_from_room(room, on_stack, length);
    }
    if (records != few)
        PyMem_Free(records);
    return merged;
}

static const char *listed_record(const void *list, int64_t index)
{
    return PyBytes_AsString(PyList_GetItem((PyObject *)list, index));
}

PyObject *merge_records(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    enum { RECORDS, SIZE };
    (void)module, (void)count;
    return merged_record(listed_record, args[RECORDS], PyList_Size(args[RECORDS]),
                         PyLong_AsLongLong(args[SIZE]));
}

PyObject *make_record(PyObject *module, PyObject *args)
{
    (void)module;
    RecordHead head = {0};
    long long rank;
    Py_buffer value;
    if (!PyArg_ParseTuple(args, "KKiiLy*", &head.call, &head.label, &head.bits, &head.reduction,
                          &rank, &value))
        return NULL;
    head.nbytes = (int32_t)value.len;
    PyObject *record = new_record(head, rank, value.buf);
    PyBuffer_Release(&value);
    return record;
}
