/* A whole put, get or accumulate in one call. What it declines goes to Python. */
#include "operands.h"
#include "reductions.h"

#define SMALL_BYTES 4096

PyObject *region_put_names[4], *region_get_names[4], *region_accumulate_names[6];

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
static bool find_counter(MappedCounter *found, PyObject *object, const StorageBase *storage,
                         bool own)
{
    *found = (MappedCounter){NULL, NULL};
    if (object == Py_None)
        return true;
    const FlagBase *flag = (FlagBase *)object;
    if (!is_flag(object) || !flag->table || flag->team != storage->team)
        return false;
    *found = flag_counter(flag, own ? flag->rank : storage->rank);
    return found->counter != NULL;
}

/* Finds a flag's slot on a rank that is not mapped. */
static bool find_slot(int32_t *slot, PyObject *object, const StorageBase *storage)
{
    const FlagBase *flag = (FlagBase *)object;
    if (object == Py_None)
        return true;
    if (!is_flag(object) || !flag->table || flag->team != storage->team || !flag->adds_natively)
        return false;
    *slot = (int32_t)(flag->offset / COUNTER_BYTES);
    return true;
}

typedef enum { DECLINED, DONE, FAILED } Outcome;

/* A call's two ends, and the caller's object that `here` was read from. */
typedef struct {
    End here, there;
    PyObject *given, *flag, *local_flag;
} Call;

static Outcome transfer_far(Call *call, bool is_get, int reduction, const StorageBase *storage)
{
    Operation operation;
    MappedCounter done;
    if (!describe_far(&operation, is_get ? OPERATION_READ : OPERATION_WRITE, &call->here,
                      &call->there, storage) ||
        !find_slot(&operation.slot, call->flag, storage) ||
        !find_counter(&done, call->local_flag, storage, true))
        return DECLINED;
    operation.detail = reduction;
    operation.done = done.counter;
    /* The operation may outlive this call, and so may not read a number from its stack. */
    bool is_number = call->here.base == (char *)&call->here.number;
    PyObject *owner = is_number
                          ? PyBytes_FromStringAndSize(call->here.base, sizeof call->here.number)
                          : Py_NewRef(call->given);
    if (owner && is_number)
        operation.here.base = PyBytes_AsString(owner);
    bool is_done = owner && perform(storage->messenger, &operation, owner);
    Py_XDECREF(owner);
    return is_done ? DONE : FAILED;
}

/* With a `reduction`, the target must be aligned. */
static Outcome transfer_and_signal(Call *call, bool is_get, int reduction,
                                   const StorageBase *storage)
{
    End *target = is_get ? &call->here : &call->there;
    End *source = is_get ? &call->there : &call->here;
    int64_t nbytes = encode(target);
    if (nbytes != encode(source) || (reduction && !is_aligned(target)))
        return DECLINED;
    if (is_far(storage))
        return transfer_far(call, is_get, reduction, storage);
    MappedCounter signal, done;
    if (!find_counter(&signal, call->flag, storage, false) ||
        !find_counter(&done, call->local_flag, storage, true))
        return DECLINED;
    bool may_overlap = target->base + target->bounds.low < source->base + source->bounds.high &&
                       source->base + source->bounds.low < target->base + target->bounds.high;
    if (nbytes && may_overlap)
        return DECLINED;

    transfer_sharing_gil(&(Transfer){start_of(target), start_of(source), nbytes, reduction});
    if (signal.counter)
        counter_add(signal.counter, 1, signal.bell);
    if (done.counter)
        counter_add(done.counter, 1, done.bell);
    return DONE;
}

static PyObject *none_if_done(Outcome outcome)
{
    return outcome == DONE ? Py_NewRef(Py_None) : NULL;
}

/* A few adjacent elements to as many: latency is all that counts, so no form is built. */
static bool put_small(const RegionBase *region, PyObject *object, PyObject *flag)
{
    const StorageBase *storage = region->storage;
    PyArrayObject *array = (PyArrayObject *)object;
    if (region->kind != REGION_STRIDED || !storage->address || !storage->writable ||
        !PyArray_CheckExact(object) || (PyObject *)PyArray_DESCR(array) != region->element ||
        PyArray_NDIM(array) != region->axes.count)
        return false;
    int64_t nbytes = PyArray_ITEMSIZE(array);
    for (int i = region->axes.count; i--;) {
        int64_t count = region->axes.shape[i];
        if (PyArray_DIM(array, i) != count || (count != 1 && (PyArray_STRIDE(array, i) != nbytes ||
                                                              region->axes.strides[i] != nbytes)))
            return false;
        nbytes *= count;
    }
    MappedCounter signal;
    if (!nbytes || nbytes > SMALL_BYTES || !find_counter(&signal, flag, storage, false))
        return false;
    char *target = (char *)AS_POINTER(storage->address) + region->axes.offset;
    if (signal.counter)
        counter_prefetch(signal.counter);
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
    return region->sender && flag == PyTuple_GetItem(region->sender, 0) &&
           !region->storage->closed && (flag == Py_None || ((FlagBase *)flag)->table) &&
           region->kind == REGION_STRIDED && PyArray_CheckExact(source) &&
           PyArray_IS_C_CONTIGUOUS(array) && read_array(&end, array, false) &&
           end.element == region->element && same_shape(&end.axes, &region->axes);
}

PyObject *region_put(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    enum { SOURCE, FLAG, LOCAL_FLAG, STREAM, TOTAL };
    RegionBase *region = (RegionBase *)self;
    PyObject *given[TOTAL];
    Call call;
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
    call.given = given[SOURCE], call.flag = given[FLAG], call.local_flag = given[LOCAL_FLAG];
    Outcome outcome;
    if (read_region(&call.there, region, TO_OVERWRITE) &&
        read_source(&call.here, call.given, region, &call.there, false) &&
        (outcome = transfer_and_signal(&call, false, 0, region->storage)))
        return none_if_done(outcome);
    return fall_back(self, "_put", args, count, keywords);
}

PyObject *new_array_like(const RegionBase *region)
{
    return PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(region->element),
                                region->axes.count, (const npy_intp *)region->axes.shape, NULL,
                                NULL, 0, NULL);
}

PyObject *region_get(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    enum { OUT, FLAG, LOCAL_FLAG, STREAM, TOTAL };
    RegionBase *region = (RegionBase *)self;
    PyObject *given[TOTAL] = {Py_None, Py_None, Py_None, Py_None};
    Call call;
    if (!serve_far_peers(region->storage))
        return NULL;
    if (!parse_arguments(args, count, keywords, region_get_names, 1, TOTAL, given) ||
        given[STREAM] != Py_None || !read_region(&call.there, region, TO_READ) ||
        (given[OUT] == Py_None && (!region->dense || call.there.any_shape)))
        return fall_back(self, "_get", args, count, keywords);
    if (!count && !keywords && region->kind == REGION_STRIDED && !region->axes.count &&
        call.there.base && PyTypeNum_ISNUMBER(native_type(region->element)))
        return PyArray_Scalar(call.there.base + call.there.axes.offset,
                              (PyArray_Descr *)region->element, NULL);
    PyObject *out = given[OUT] == Py_None ? new_array_like(region) : Py_NewRef(given[OUT]);
    if (!out)
        return NULL;
    call.given = out, call.flag = given[FLAG], call.local_flag = given[LOCAL_FLAG];
    Outcome outcome = DECLINED;
    if (read_local(&call.here, out, region, TO_OVERWRITE) && shapes_fit(&call.here, &call.there) &&
        (outcome = transfer_and_signal(&call, true, 0, region->storage)) == DONE)
        /* As in NumPy, one element is a scalar. */
        return given[OUT] == Py_None && given[LOCAL_FLAG] == Py_None
                   ? PyArray_Return((PyArrayObject *)out)
                   : out;
    Py_DECREF(out);
    return outcome == FAILED ? NULL : fall_back(self, "_get", args, count, keywords);
}

PyObject *region_accumulate(PyObject *self, PyObject *const *args, Py_ssize_t count,
                            PyObject *keywords)
{
    enum { SOURCE, OP, FLAG, LOCAL_FLAG, STREAM, ATOMIC, TOTAL };
    RegionBase *region = (RegionBase *)self;
    const StorageBase *storage = region->storage;
    PyObject *given[TOTAL] = {NULL, NULL, Py_None, Py_None, Py_None, Py_True};
    Call call;
    Outcome outcome;
    if (parse_arguments(args, count, keywords, region_accumulate_names, 2, TOTAL, given) &&
        given[SOURCE] && given[STREAM] == Py_None && region->dense) {
        /* The atomics on a window are the backend's, unless it has left them to the engine. */
        bool atomic =
            given[ATOMIC] == Py_True && (storage->doorbell || !storage->team || is_far(storage));
        call.given = given[SOURCE], call.flag = given[FLAG], call.local_flag = given[LOCAL_FLAG];
        int op = given[OP] ? read_op(given[OP]) : OP_SUM;
        int reduction = reduction_of(op, (PyArray_Descr *)region->element);
        if (reduction && (atomic || given[ATOMIC] == Py_False) &&
            read_region(&call.there, region, TO_UPDATE) &&
            read_source(&call.here, call.given, region, &call.there, false) &&
            (outcome = transfer_and_signal(&call, false,
                                           atomic ? reduction : reduction + NOT_ATOMIC, storage)))
            return none_if_done(outcome);
    }
    return fall_back(self, "_accumulate", args, count, keywords);
}
