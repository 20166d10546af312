/* Shared memory that stays mapped while Python refers to it. Unlike the mmap module's, it keeps
 * no descriptor open. */
#include "binding.h"

typedef struct {
    PyObject_HEAD
    char *address;
    long long nbytes;
} Mapping;

long live_mappings;

static PyObject *mapping_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    int descriptor;
    long long nbytes;
    if (!PyArg_ParseTuple(args, "iL", &descriptor, &nbytes))
        return NULL;
    char *address = os_map(descriptor, nbytes);
    if (!address)
        return PyErr_SetFromErrno(PyExc_OSError);
    Mapping *mapping = (Mapping *)PyType_GenericAlloc(type, 0);
    if (!mapping) {
        os_unmap(address, nbytes);
        return NULL;
    }
    live_mappings++;
    mapping->address = address;
    mapping->nbytes = nbytes;
    return (PyObject *)mapping;
}

static void mapping_dealloc(PyObject *self)
{
    live_mappings--;
    os_unmap(((Mapping *)self)->address, ((Mapping *)self)->nbytes);
    free_instance(self);
}

static int mapping_get_buffer(PyObject *self, Py_buffer *view, int flags)
{
    Mapping *mapping = (Mapping *)self;
    return PyBuffer_FillInfo(view, self, mapping->address, mapping->nbytes, 0, flags);
}

static PyObject *mapping_populate(PyObject *self, PyObject *args)
{
    long long offset, nbytes;
    bool backed;
    if (!PyArg_ParseTuple(args, "LL", &offset, &nbytes))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    backed = os_populate(((Mapping *)self)->address + offset, nbytes);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(backed);
}

static PyMethodDef methods[] = {{"populate", mapping_populate, METH_VARARGS, NULL}, {0}};

static PyMemberDef members[] = {
    {"address", T_LONGLONG, offsetof(Mapping, address), READONLY, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, mapping_new},
    {Py_tp_dealloc, mapping_dealloc},
    {Py_bf_getbuffer, mapping_get_buffer},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {0},
};

PyType_Spec mapping_spec = {"rmacore._native._core.Mapping", sizeof(Mapping), 0, Py_TPFLAGS_DEFAULT,
                            slots};
