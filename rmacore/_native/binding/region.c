/* The bases of rmacore's Region and of the port that it lies in. */
#include "binding.h"

static PyMemberDef port_members[] = {
    {"team_number", T_LONGLONG, offsetof(PortBase, team), 0, NULL},
    {"rank", T_LONGLONG, offsetof(PortBase, rank), 0, NULL},
    {"mapped_address", T_LONGLONG, offsetof(PortBase, address), 0, NULL},
    {"here", T_BOOL, offsetof(PortBase, here), 0, NULL},
    {"writable", T_BOOL, offsetof(PortBase, writable), 0, NULL},
    {"closed", T_BOOL, offsetof(PortBase, closed), 0, NULL},
    {0},
};

static PyType_Slot port_slots[] = {{Py_tp_members, port_members}, {0}};

PyType_Spec port_spec = {"rmacore._native._core.PortBase", sizeof(PortBase), 0,
                         Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, port_slots};

static RegionBase *new_region(PyTypeObject *type, PyObject *port, PyObject *element,
                              PyObject *selection)
{
    RegionBase *region = (RegionBase *)PyType_GenericAlloc(type, 0);
    if (region) {
        region->port = (PortBase *)Py_NewRef(port);
        region->element = Py_NewRef(element);
        region->selection = Py_NewRef(selection);
    }
    return region;
}

static PyObject *region_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    PyObject *port, *element, *selection;
    int dense;
    if (!PyArg_ParseTuple(args, "O!OOp", port_type, &port, &element, &selection, &dense))
        return NULL;
    RegionBase *region = new_region(type, port, element, selection);
    if (region)
        region->dense = dense && PyArray_DescrCheck(element);
    return (PyObject *)region;
}

static int region_traverse(PyObject *self, visitproc visit, void *arg)
{
    RegionBase *region = (RegionBase *)self;
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(region->port);
    Py_VISIT(region->selection);
    Py_VISIT(region->sender);
    return 0;
}

static void region_dealloc(PyObject *self)
{
    RegionBase *region = (RegionBase *)self;
    PyObject_GC_UnTrack(self);
    Py_XDECREF((PyObject *)region->port);
    Py_XDECREF(region->element);
    Py_XDECREF(region->selection);
    Py_XDECREF(region->code);
    Py_XDECREF(region->sender);
    free_instance(self);
}

static PyObject *region_subscript(PyObject *self, PyObject *index)
{
    RegionBase *region = (RegionBase *)self;
    Axes axes;
    if (region->kind != REGION_STRIDED || !index_axes(&region->axes, index, &axes))
        return fall_back(self, "_index", &index, 1, NULL);
    RegionBase *part = new_region(Py_TYPE(self), (PyObject *)region->port, region->element, Py_None);
    if (part) {
        part->kind = REGION_STRIDED;
        part->dense = true;
        part->distinct = region->distinct;
        part->axes = axes;
    }
    return (PyObject *)part;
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

/* The code is set once, since a copy on another thread may be reading it. */
static PyObject *region_set_code(PyObject *self, PyObject *args)
{
    RegionBase *region = (RegionBase *)self;
    PyObject *shape, *code;
    long long low, high;
    if (PyArg_ParseTuple(args, "OO!LL", &shape, &PyArray_Type, &code, &low, &high) &&
        region->kind == REGION_OPAQUE &&
        (shape == Py_None || read_lengths(shape, region->axes.shape))) {
        region->axes.count = shape == Py_None ? 0 : (int)PyTuple_Size(shape);
        region->code = Py_NewRef(code);
        region->low = low;
        region->high = high;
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

static PyObject *region_get_strides(PyObject *self, PyObject *unused)
{
    (void)unused;
    const Axes *axes = &((RegionBase *)self)->axes;
    return Py_BuildValue("NNL", as_tuple(axes->shape, axes->count),
                         as_tuple(axes->strides, axes->count), (long long)axes->offset);
}

PyDoc_STRVAR(
    region_put_doc,
    "put($self, /, source, *, flag=None, local_flag=None, stream=None)\n--\n\n"
    "Does what ``target[index] = source`` does in NumPy, on the region's rank.\n\n"
    "On return the source may be reused. With ``local_flag`` it may be reused once that flag has\n"
    "grown by 1 on this rank. ``flag`` grows by 1 on the target after every byte is visible\n"
    "there. An array's dtype is never converted (``TypeError``); shapes that do not broadcast\n"
    "and repeated target indices are a ``ValueError``.");

static PyMethodDef region_methods[] = {
    {"put", AS_METHOD(region_put), METH_FASTCALL | METH_KEYWORDS, region_put_doc},
    {"_try_get", AS_METHOD(region_try_get), METH_FASTCALL, NULL},
    {"_set_strides", region_set_strides, METH_VARARGS, NULL},
    {"_get_strides", region_get_strides, METH_NOARGS, NULL},
    {"_set_code", region_set_code, METH_VARARGS, NULL},
    {0},
};

static PyMemberDef region_members[] = {
    {"_port", T_OBJECT_EX, offsetof(RegionBase, port), READONLY, NULL},
    {"_element", T_OBJECT_EX, offsetof(RegionBase, element), READONLY, NULL},
    {"_known_selection", T_OBJECT_EX, offsetof(RegionBase, selection), 0, NULL},
    {"_is_native", T_INT, offsetof(RegionBase, kind), READONLY, NULL},
    {"_distinct", T_BOOL, offsetof(RegionBase, distinct), 0, NULL},
    {"_sender", T_OBJECT_EX, offsetof(RegionBase, sender), 0, NULL},
    {0},
};

static PyType_Slot region_slots[] = {
    {Py_tp_new, region_new},
    {Py_tp_dealloc, region_dealloc},
    {Py_tp_traverse, region_traverse},
    {Py_mp_subscript, region_subscript},
    {Py_tp_methods, region_methods},
    {Py_tp_members, region_members},
    {0},
};

PyType_Spec region_spec = {"rmacore._native._core.RegionBase", sizeof(RegionBase), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
                           region_slots};
