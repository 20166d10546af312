/* A whole put or get to mapped memory in one call.
 *
 * This path takes only what is plainly right. Whatever it declines, wrong arguments included,
 * goes to the Python one, which handles or explains it. */
#include "binding.h"

#include <string.h>

#define SMALL_BYTES 4096

PyObject *region_put_names[4];

/* One end of a copy: an array or a region. */
typedef struct {
    char *base;
    PyObject *element;
    const int64_t *code;
    int64_t low, high;
    bool any_shape;
    Axes axes;
    int64_t own_code[1 + 4 * REGION_MAX_AXES + 2];
} End;

static bool read_array(End *end, PyArrayObject *array, bool written)
{
    int count = PyArray_NDIM(array);
    if (count > REGION_MAX_AXES || (written && !PyArray_ISWRITEABLE(array)))
        return false;
    end->base = PyArray_DATA(array);
    end->element = (PyObject *)PyArray_DESCR(array);
    end->code = NULL;
    end->any_shape = false;
    end->axes.count = count;
    end->axes.offset = 0;
    for (int i = 0; i < count; i++) {
        end->axes.shape[i] = PyArray_DIM(array, i);
        end->axes.strides[i] = PyArray_STRIDE(array, i);
        if (written && !end->axes.strides[i] && end->axes.shape[i] > 1)
            return false;
    }
    return true;
}

static bool read_region(End *end, const RegionBase *region, bool written)
{
    if (region->kind == REGION_OPAQUE || !region->port->address ||
        (written && !(region->port->writable && region->distinct)))
        return false;
    end->base = AS_POINTER(region->port->address);
    end->element = region->element;
    end->code = region->kind == REGION_STRIDED ? NULL : PyArray_DATA((PyArrayObject *)region->code);
    end->low = region->low;
    end->high = region->high;
    end->any_shape = region->kind == REGION_TYPED;
    end->axes = region->axes;
    return true;
}

/* The application's side of a put or get to `region`. */
static bool read_local(End *end, PyObject *object, const RegionBase *region, bool written)
{
    if (PyArray_CheckExact(object))
        return region->dense && read_array(end, (PyArrayObject *)object, written);
    return PyObject_TypeCheck(object, region_type) && read_region(end, (RegionBase *)object, written) &&
           ((RegionBase *)object)->port->here;
}

static bool same_element(PyObject *one, PyObject *other)
{
    if (one == other)
        return true;
    int equal = Py_TYPE(one) == Py_TYPE(other) ? PyObject_RichCompareBool(one, other, Py_EQ) : 0;
    if (equal < 0)
        PyErr_Clear();
    return equal > 0;
}

static bool same_shape(const Axes *one, const Axes *other)
{
    if (one->count != other->count)
        return false;
    for (int i = 0; i < one->count; i++)
        if (one->shape[i] != other->shape[i])
            return false;
    return true;
}

static bool broadcast(Axes *axes, const Axes *wanted)
{
    int added = wanted->count - axes->count;
    if (added < 0)
        return false;
    for (int i = wanted->count; i--;) {
        int64_t length = i < added ? 1 : axes->shape[i - added];
        if (length != wanted->shape[i] && length != 1)
            return false;
        axes->strides[i] = length == 1 ? 0 : axes->strides[i - added];
        axes->shape[i] = wanted->shape[i];
    }
    axes->count = wanted->count;
    return true;
}

/* Writes the normal form of a strided end, from its innermost node outwards. */
static void encode(End *end)
{
    if (end->code)
        return;
    int64_t nbytes = PyDataType_ELSIZE((PyArray_Descr *)end->element);
    int64_t *node = end->own_code + sizeof end->own_code / sizeof *end->own_code - 2;
    node[NODE_KIND] = NODE_RUN;
    node[NODE_BYTES] = nbytes;
    end->low = end->axes.offset;
    end->high = end->low + nbytes;
    for (int i = end->axes.count; i--;) {
        int64_t count = end->axes.shape[i], step = end->axes.strides[i];
        if (count == 1)
            continue;
        if (node[NODE_KIND] != NODE_RUN || step != nbytes) {
            node -= NODE_DATA + 1;
            node[NODE_KIND] = NODE_STRIDE;
            node[NODE_COUNT] = count;
            node[NODE_DATA] = step;
        }
        node[NODE_BYTES] = nbytes *= count;
        *(step < 0 ? &end->low : &end->high) += (count - 1) * step;
    }
    *--node = end->axes.offset;
    end->code = node;
}

/* Nearly always of the same class as last time, which spares a walk through its bases. */
static bool is_flag(PyObject *object)
{
    static PyObject *known;
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (type == known)
        return true;
    if (!PyObject_TypeCheck(object, flag_type))
        return false;
    known = known ? known : Py_NewRef(type);
    return true;
}

/* Finds a flag's counter on a rank. None is found, as no counter. */
static bool find_counter(MappedCounter *found, PyObject *object, const PortBase *port, bool own)
{
    found->counter = NULL;
    if (object == Py_None)
        return true;
    const FlagBase *flag = (FlagBase *)object;
    if (!is_flag(object) || !flag->table || flag->team != port->team)
        return false;
    *found = ((MappedCounter *)AS_POINTER(flag->table))[own ? flag->rank : port->rank];
    return found->counter != NULL;
}

static bool copy_and_signal(End *target, End *source, const PortBase *port, PyObject *flag,
                            PyObject *local_flag)
{
    MappedCounter signal, done;
    if (!same_element(target->element, source->element) ||
        !find_counter(&signal, flag, port, false) || !find_counter(&done, local_flag, port, true))
        return false;
    encode(target);
    encode(source);
    int64_t nbytes = form_bytes(target->code);
    bool may_overlap = target->base + target->low < source->base + source->high &&
                       source->base + source->low < target->base + target->high;
    if (nbytes != form_bytes(source->code) || (nbytes && may_overlap))
        return false;

    Transfer transfer = {
        {target->base, target->code, 0}, {source->base, source->code, 0}, nbytes, 0};
    if (nbytes < GIL_BYTES) {
        transfer_all(&transfer);
    } else {
        Py_BEGIN_ALLOW_THREADS
        transfer_all(&transfer);
        Py_END_ALLOW_THREADS
    }
    if (signal.counter)
        counter_add(signal.counter, 1, signal.bell);
    if (done.counter)
        counter_add(done.counter, 1, done.bell);
    return true;
}

static bool shapes_fit(const End *target, const End *source)
{
    return target->any_shape || source->any_shape || same_shape(&target->axes, &source->axes);
}

/* A few adjacent elements to as many: latency is all that counts, so no form is built. */
static bool put_small(const RegionBase *region, PyObject *object, PyObject *flag)
{
    const PortBase *port = region->port;
    PyArrayObject *array = (PyArrayObject *)object;
    if (region->kind != REGION_STRIDED || !port->address || !port->writable ||
        !PyArray_CheckExact(object) || (PyObject *)PyArray_DESCR(array) != region->element ||
        PyArray_NDIM(array) != region->axes.count)
        return false;
    int64_t nbytes = PyArray_ITEMSIZE(array);
    for (int i = region->axes.count; i--;) {
        int64_t count = region->axes.shape[i];
        if (PyArray_DIM(array, i) != count ||
            (count != 1 && (PyArray_STRIDE(array, i) != nbytes || region->axes.strides[i] != nbytes)))
            return false;
        nbytes *= count;
    }
    MappedCounter signal;
    if (!nbytes || nbytes > SMALL_BYTES || !find_counter(&signal, flag, port, false))
        return false;
    char *target = (char *)AS_POINTER(port->address) + region->axes.offset;
    memmove(target, PyArray_DATA(array), (size_t)nbytes);
    if (signal.counter)
        counter_add(signal.counter, 1, signal.bell);
    return true;
}

/* Whether a put is like the latest one, for which Python found a sender. */
static bool suits_sender(const RegionBase *region, PyObject *source, PyObject *flag)
{
    End end;
    PyArrayObject *array = (PyArrayObject *)source;
    return region->sender && flag == PyTuple_GetItem(region->sender, 0) && !region->port->closed &&
           (flag == Py_None || ((FlagBase *)flag)->table) && region->kind == REGION_STRIDED &&
           PyArray_CheckExact(source) && PyArray_IS_C_CONTIGUOUS(array) &&
           read_array(&end, array, false) && end.element == region->element &&
           same_shape(&end.axes, &region->axes);
}

PyObject *region_put(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    enum { SOURCE, FLAG, LOCAL_FLAG, STREAM, TOTAL };
    RegionBase *region = (RegionBase *)self;
    PyObject *given[TOTAL];
    End target, source;
    if (!parse_quickly(args, count, keywords, region_put_names, TOTAL, given) ||
        given[STREAM] != Py_None)
        return fall_back(self, "_put", args, count, keywords);
    if (given[LOCAL_FLAG] == Py_None && put_small(region, given[SOURCE], given[FLAG]))
        Py_RETURN_NONE;
    if (given[LOCAL_FLAG] == Py_None && suits_sender(region, given[SOURCE], given[FLAG])) {
        PyObject *sender = Py_NewRef(PyTuple_GetItem(region->sender, 1));
        PyObject *result = PyObject_CallFunctionObjArgs(sender, given[SOURCE], NULL);
        Py_DECREF(sender);
        return result;
    }
    if (read_region(&target, region, true) && read_local(&source, given[SOURCE], region, false) &&
        (shapes_fit(&target, &source) || (!source.code && broadcast(&source.axes, &target.axes))) &&
        copy_and_signal(&target, &source, region->port, given[FLAG], given[LOCAL_FLAG]))
        Py_RETURN_NONE;
    return fall_back(self, "_put", args, count, keywords);
}

PyObject *region_try_get(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    enum { OUT, FLAG, LOCAL_FLAG, TOTAL };
    RegionBase *region = (RegionBase *)self;
    End target, source;
    return PyBool_FromLong(
        count == TOTAL && read_region(&source, region, false) &&
        read_local(&target, args[OUT], region, true) && shapes_fit(&target, &source) &&
        copy_and_signal(&target, &source, region->port, args[FLAG], args[LOCAL_FLAG]));
}
