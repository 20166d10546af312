/* The bases of rmacore's Region and of the storage that it lies in. */
#include "binding.h"

#include <string.h>

static PyMemberDef storage_members[] = {
    {"team_number", T_LONGLONG, offsetof(StorageBase, team), 0, NULL},
    {"rank", T_LONGLONG, offsetof(StorageBase, rank), 0, NULL},
    {"mapped_address", T_LONGLONG, offsetof(StorageBase, address), 0, NULL},
    {"doorbell", T_LONGLONG, offsetof(StorageBase, doorbell), 0, NULL},
    {"messenger_address", T_LONGLONG, offsetof(StorageBase, messenger), 0, NULL},
    {"key", T_INT, offsetof(StorageBase, key), 0, NULL},
    {"here", T_BOOL, offsetof(StorageBase, here), 0, NULL},
    {"writable", T_BOOL, offsetof(StorageBase, writable), 0, NULL},
    {"closed", T_BOOL, offsetof(StorageBase, closed), 0, NULL},
    {0},
};

static PyType_Slot storage_slots[] = {{Py_tp_members, storage_members}, {0}};

PyType_Spec storage_spec = {"rmacore._native._core.StorageBase", sizeof(StorageBase), 0,
                         Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, storage_slots};

static RegionBase *new_region(PyTypeObject *type, PyObject *storage, PyObject *element,
                              PyObject *selection)
{
    RegionBase *region = (RegionBase *)PyType_GenericAlloc(type, 0);
    if (region) {
        region->storage = (StorageBase *)Py_NewRef(storage);
        region->element = Py_NewRef(element);
        region->selection = Py_NewRef(selection);
    }
    return region;
}

static PyObject *region_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    PyObject *storage, *element, *selection;
    int dense;
    if (!PyArg_ParseTuple(args, "O!OOp", storage_type, &storage, &element, &selection, &dense))
        return NULL;
    RegionBase *region = new_region(type, storage, element, selection);
    if (region)
        region->dense = dense && PyArray_DescrCheck(element);
    return (PyObject *)region;
}

static int region_traverse(PyObject *self, visitproc visit, void *arg)
{
    RegionBase *region = (RegionBase *)self;
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(region->storage);
    Py_VISIT(region->selection);
    Py_VISIT(region->sender);
    Py_VISIT(region->checked);
    return 0;
}

static void region_dealloc(PyObject *self)
{
    RegionBase *region = (RegionBase *)self;
    PyObject_GC_UnTrack(self);
    Py_XDECREF((PyObject *)region->storage);
    Py_XDECREF(region->element);
    Py_XDECREF(region->selection);
    Py_XDECREF(region->code);
    Py_XDECREF(region->sender);
    Py_XDECREF(region->checked);
    if (region->table_code)
        PyMem_Free(region->table_code);
    free_instance(self);
}

static PyObject *region_subscript(PyObject *self, PyObject *index)
{
    RegionBase *region = (RegionBase *)self;
    if (region->kind == REGION_STRIDED) {
        RegionBase *part =
            new_region(Py_TYPE(self), (PyObject *)region->storage, region->element, Py_None);
        if (!part || index_region(part, region, index))
            return (PyObject *)part;
        Py_DECREF((PyObject *)part);
        if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
            return NULL;
        PyErr_Clear();
    }
    return fall_back(self, "_index", &index, 1, NULL);
}

/* False if the tuple is too long, or on an error. */
static bool read_lengths(PyObject *tuple, int64_t *values)
{
    Py_ssize_t count = PyTuple_Size(tuple);
    for (Py_ssize_t i = 0; i < min64(count, REGION_MAX_AXES); i++)
        values[i] = PyLong_AsLongLong(PyTuple_GetItem(tuple, i));
    return count <= REGION_MAX_AXES && !PyErr_Occurred();
}

static PyObject *none_unless_failed(void) { return PyErr_Occurred() ? NULL : Py_NewRef(Py_None); }

static PyObject *region_set_strides(PyObject *self, PyObject *args)
{
    RegionBase *region = (RegionBase *)self;
    PyObject *shape, *strides;
    long long offset;
    if (PyArg_ParseTuple(args, "OOL", &shape, &strides, &offset) && region->dense &&
        read_lengths(shape, region->axes.shape) && read_lengths(strides, region->axes.strides)) {
        region->axes.count = (int)PyTuple_Size(shape);
        region->axes.offset = offset;
        region->kind = REGION_STRIDED;
    }
    return none_unless_failed();
}

static bool lacks_code(const RegionBase *region)
{
    return region->kind == REGION_OPAQUE || region->kind == REGION_INDEXED;
}

static PyObject *region_lacks_code(PyObject *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(lacks_code((RegionBase *)self));
}

/* The code is set once, and `table_code` is kept: a copy on another thread may be reading either. */
static PyObject *region_set_code(PyObject *self, PyObject *args)
{
    RegionBase *region = (RegionBase *)self;
    PyObject *shape, *code;
    long long low, high, grain;
    if (PyArg_ParseTuple(args, "OO!LLL", &shape, &PyArray_Type, &code, &low, &high, &grain) &&
        lacks_code(region) && (shape == Py_None || read_lengths(shape, region->axes.shape))) {
        region->axes.count = shape == Py_None ? 0 : (int)PyTuple_Size(shape);
        region->code = Py_NewRef(code);
        region->words = PyArray_DATA((PyArrayObject *)code);
        region->word_count = PyArray_SIZE((PyArrayObject *)code);
        region->bounds = (Bounds){low, high, grain};
        region->kind = shape == Py_None ? REGION_TYPED : REGION_CODED;
    }
    return none_unless_failed();
}

static PyObject *as_tuple(const int64_t *values, int count)
{
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *value = PyLong_FromLongLong(values[i]);
        if (!value || PyTuple_SetItem(tuple, i, value) < 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

/* A copy of the table, with the region's number of axes. */
static PyObject *table_as_array(const RegionBase *region)
{
    npy_intp shape[REGION_MAX_AXES];
    for (int i = 0; i < region->axes.count; i++)
        shape[i] = i == region->table_axis ? region->axes.shape[i] : 1;
    PyArrayObject *array = (PyArrayObject *)PyArray_SimpleNew(region->axes.count, shape, NPY_INT64);
    if (array)
        memcpy(PyArray_DATA(array), region->table, (size_t)PyArray_NBYTES(array));
    return (PyObject *)array;
}

static PyObject *region_describe(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    const RegionBase *region = (RegionBase *)self;
    const Axes *axes = &region->axes;
    PyObject *tables =
        region->table ? Py_BuildValue("(N)", table_as_array(region)) : PyTuple_New(0);
    return Py_BuildValue("NNLON", as_tuple(axes->shape, axes->count),
                         as_tuple(axes->strides, axes->count), (long long)axes->offset,
                         region->element, tables);
}

PyDoc_STRVAR(
    region_put_doc,
    "put($self, /, source, *, flag=None, local_flag=None, stream=None)\n--\n\n"
    "Does what ``target[index] = source`` does in NumPy, on the region's rank.\n\n"
    "On return the source may be reused. With ``local_flag`` it may be reused once that flag has\n"
    "grown by 1 on this rank. ``flag`` grows by 1 on the target after every byte is visible\n"
    "there. An array's dtype is never converted (``TypeError``); shapes that do not broadcast\n"
    "and repeated target indices are a ``ValueError``.");

PyDoc_STRVAR(
    region_get_doc,
    "get($self, /, out=None, *, flag=None, local_flag=None, stream=None)\n--\n\n"
    "Returns what ``target[index]`` holds, in ``out`` if that is given.\n\n"
    "The data is there on return or, with ``local_flag``, once that has grown by 1 on this\n"
    "rank. ``flag`` grows by 1 on the owner once the region has been read.");

PyDoc_STRVAR(
    region_accumulate_doc,
    "accumulate($self, /, source, op='sum', *, flag=None, local_flag=None, stream=None, "
    "atomic=True)\n--\n\n"
    "Like ``put``, but combines each element with its target; a repeated index counts again.\n\n"
    "``op`` is ``sum``, ``prod``, ``min``, ``max`` or, for integers and booleans, ``and``, ``or``\n"
    "or ``xor``. Concurrent updates of a 32- or 64-bit element are atomic when all use the same\n"
    "``op``. ``atomic=False`` says that nobody else touches these elements meanwhile, and is as\n"
    "quick as a copy.");

PyDoc_STRVAR(
    region_fetch_add_doc,
    "fetch_add($self, /, n)\n--\n\n"
    "Adds ``n`` to each aligned 32- or 64-bit integer, atomically, and returns the old values.\n\n"
    "They are a new array of the region's shape or, for one element and a scalar, an ``int``. It\n"
    "is complete at the target on return. Repeated indices take effect in order, and sums wrap.");

PyDoc_STRVAR(
    region_swap_doc,
    "swap($self, /, new)\n--\n\n"
    "Stores ``new`` in each integer, atomically, and returns the old values as ``fetch_add`` does.");

PyDoc_STRVAR(
    region_compare_swap_doc,
    "compare_swap($self, /, expected, new)\n--\n\n"
    "Like ``swap``, and atomic with it, but stores ``new`` only where the integer is ``expected``.");

#define OPERATION(name)                                                                            \
    {#name, AS_METHOD(region_##name), METH_FASTCALL | METH_KEYWORDS, region_##name##_doc}

static PyMethodDef region_methods[] = {
    OPERATION(put),
    OPERATION(get),
    OPERATION(accumulate),
    OPERATION(fetch_add),
    OPERATION(swap),
    OPERATION(compare_swap),
    {"_set_strides", region_set_strides, METH_VARARGS, NULL},
    {"_describe", region_describe, METH_NOARGS, NULL},
    {"_set_code", region_set_code, METH_VARARGS, NULL},
    {0},
};

static PyMemberDef region_members[] = {
    {"_storage", T_OBJECT_EX, offsetof(RegionBase, storage), READONLY, NULL},
    {"_element", T_OBJECT_EX, offsetof(RegionBase, element), READONLY, NULL},
    {"_known_selection", T_OBJECT_EX, offsetof(RegionBase, selection), 0, NULL},
    {"_checked", T_OBJECT, offsetof(RegionBase, checked), 0, NULL},
    {"_distinct", T_BOOL, offsetof(RegionBase, distinct), 0, NULL},
    {"_sender", T_OBJECT_EX, offsetof(RegionBase, sender), 0, NULL},
    {0},
};

static PyGetSetDef region_properties[] = {{"_lacks_code", region_lacks_code, NULL, NULL, NULL},
                                          {0}};

static PyType_Slot region_slots[] = {
    {Py_tp_new, region_new},
    {Py_tp_dealloc, region_dealloc},
    {Py_tp_traverse, region_traverse},
    {Py_mp_subscript, region_subscript},
    {Py_tp_methods, region_methods},
    {Py_tp_members, region_members},
    {Py_tp_getset, region_properties},
    {0},
};

PyType_Spec region_spec = {"rmacore._native._core.RegionBase", sizeof(RegionBase), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
                           region_slots};
