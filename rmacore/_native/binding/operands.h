/* The two ends of an operation that stays in C, read from arrays, regions and numbers.
 *
 * These functions take only what is plainly right, and otherwise return false with no error set.
 * Whatever they decline, wrong arguments included, goes to Python, which handles or explains it.
 * They are inline because a whole put takes less than 100 ns. */
#pragma once

#include "messenger.h"

#include <float.h>
#include <math.h>
#include <string.h>

/* The words of a strided form: its offset, a stride for each axis, and a run. */
#define STRIDED_CODE_WORDS (1 + 4 * REGION_MAX_AXES + 2)

/* Python finds runs and strides in an index array, which takes as long as copying this many
 * scattered elements. So it is asked to once a region has been used for as many. */
#define USES_BEFORE_TUNING (1 << 17)

typedef struct {
    char *base;
    PyObject *element;
    const int64_t *code; /* NULL until a strided end is encoded */
    int64_t words;       /* its length */
    Bounds bounds;
    bool any_shape;
    Axes axes;
    int64_t own_code[STRIDED_CODE_WORDS];
    union {
        uint8_t u8;
        uint16_t u16;
        uint32_t u32;
        uint64_t u64;
        float f32;
        double f64;
    } number;
} End;

static inline int64_t element_bytes(PyObject *dtype)
{
    return PyDataType_ELSIZE((PyArray_Descr *)dtype);
}

/* NumPy's number for a type in this machine's byte order, or else NPY_NOTYPE. */
static inline int native_type(PyObject *dtype)
{
    PyArray_Descr *descr = (PyArray_Descr *)dtype;
    return PyArray_ISNBO(descr->byteorder) ? descr->type_num : NPY_NOTYPE;
}

static inline bool is_integer(PyObject *object)
{
    return PyLong_CheckExact(object) || PyArray_IsScalar(object, Integer);
}

/* An integer as the bits of an integer dtype. With `may_decrement`, an unsigned dtype also takes
 * the negative numbers of the signed one. */
static inline bool read_integer(uint64_t *bits, PyObject *object, PyObject *dtype,
                                bool may_decrement)
{
    if (!is_integer(object))
        return false;
    bool is_signed = PyTypeNum_ISSIGNED(native_type(dtype));
    uint64_t greatest = UINT64_MAX >> (64 - 8 * element_bytes(dtype));
    int overflow;
    long long value = PyLong_AsLongLongAndOverflow(object, &overflow);
    *bits = (uint64_t)value;
    if (overflow > 0) {
        PyObject *large = PyNumber_Index(object);
        *bits = large ? PyLong_AsUnsignedLongLong(large) : UINT64_MAX;
        Py_XDECREF(large);
    }
    if (*bits == UINT64_MAX && PyErr_Occurred()) {
        PyErr_Clear();
        return false;
    }
    if (overflow <= 0 && value < 0)
        return !overflow && (is_signed || may_decrement) && ~*bits <= greatest / 2;
    return *bits <= (is_signed ? greatest / 2 : greatest);
}

static inline bool read_real(double *value, PyObject *object)
{
    if (PyFloat_CheckExact(object) || Py_IS_TYPE(object, &PyDoubleArrType_Type)) {
        *value = PyFloat_AsDouble(object);
        return true;
    }
    /* A larger integer would be rounded twice on its way to a float32. */
    const long long exact = 1LL << 53;
    int overflow = 1;
    long long whole =
        PyLong_CheckExact(object) ? PyLong_AsLongLongAndOverflow(object, &overflow) : 0;
    *value = (double)whole;
    return !overflow && -exact <= whole && whole <= exact;
}

/* A number, as an array of no axes. */
static inline bool read_number(End *end, PyObject *object, PyObject *dtype, bool may_decrement)
{
    int type = native_type(dtype);
    uint64_t bits;
    double real;
    if (PyTypeNum_ISINTEGER(type) && read_integer(&bits, object, dtype, may_decrement)) {
        switch (element_bytes(dtype)) {
        case 1:  end->number.u8 = (uint8_t)bits; break;
        case 2:  end->number.u16 = (uint16_t)bits; break;
        case 4:  end->number.u32 = (uint32_t)bits; break;
        default: end->number.u64 = bits;
        }
    } else if (type == NPY_DOUBLE && read_real(&real, object)) {
        end->number.f64 = real;
    } else if (type == NPY_FLOAT && read_real(&real, object) && !(fabs(real) > FLT_MAX)) {
        end->number.f32 = (float)real;
    } else {
        return false;
    }
    end->base = (char *)&end->number;
    end->element = dtype;
    end->code = NULL;
    end->any_shape = false;
    end->axes.count = 0;
    end->axes.offset = 0;
    return true;
}

static inline bool read_array(End *end, PyArrayObject *array, bool written)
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

typedef enum { TO_READ, TO_UPDATE, TO_OVERWRITE } Use; /* only the last forbids repeats */

static inline bool read_region(End *end, RegionBase *region, Use use)
{
    if (region->kind == REGION_OPAQUE || !(region->storage->address || is_far(region->storage)) ||
        (use != TO_READ && !region->storage->writable))
        return false;
    if (region->kind == REGION_INDEXED) {
        if (region->uses > USES_BEFORE_TUNING)
            return false;
        region->uses += min64(region->axes.shape[region->table_axis], USES_BEFORE_TUNING / 4);
        if (use == TO_OVERWRITE && !region->distinct)
            region->distinct = table_is_distinct(region);
    }
    if (use == TO_OVERWRITE && !region->distinct)
        return false;
    end->base = AS_POINTER(region->storage->address);
    end->element = region->element;
    end->code = region->words;
    end->words = region->word_count;
    end->bounds = region->bounds;
    end->any_shape = region->kind == REGION_TYPED;
    end->axes = region->axes;
    return true;
}

static inline bool same_element(PyObject *one, PyObject *other)
{
    if (one == other)
        return true;
    int equal = Py_TYPE(one) == Py_TYPE(other) ? PyObject_RichCompareBool(one, other, Py_EQ) : 0;
    if (equal < 0)
        PyErr_Clear();
    return equal > 0;
}

/* An array, or a region of this rank, that has the elements of `region`. */
static inline bool read_local(End *end, PyObject *object, const RegionBase *region, Use use)
{
    bool is_read =
        PyArray_CheckExact(object)
            ? region->dense && read_array(end, (PyArrayObject *)object, use != TO_READ)
            : PyObject_TypeCheck(object, region_type) && ((RegionBase *)object)->storage->here &&
                  read_region(end, (RegionBase *)object, use);
    return is_read && same_element(end->element, region->element);
}

static inline bool same_shape(const Axes *one, const Axes *other)
{
    if (one->count != other->count)
        return false;
    for (int i = 0; i < one->count; i++)
        if (one->shape[i] != other->shape[i])
            return false;
    return true;
}

static inline bool shapes_fit(const End *one, const End *other)
{
    return one->any_shape || other->any_shape || same_shape(&one->axes, &other->axes);
}

static inline bool broadcast(Axes *axes, const Axes *wanted)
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

/* What goes to `target`, which was read from `region`: one element for each of its own. */
static inline bool read_source(End *source, PyObject *object, const RegionBase *region,
                               const End *target, bool may_decrement)
{
    bool is_number = !PyArray_CheckExact(object) && region->dense &&
                     read_number(source, object, region->element, may_decrement);
    return (is_number || read_local(source, object, region, TO_READ)) &&
           (shapes_fit(target, source) ||
            (!source->code && broadcast(&source->axes, &target->axes)));
}

/* Starts a form at the end of its buffer with one element. Loops are then put before it. */
static inline int64_t *encode_element(int64_t *buffer_end, int64_t offset, int64_t nbytes,
                                      Bounds *bounds)
{
    int64_t *node = buffer_end - 2;
    node[NODE_KIND] = NODE_RUN;
    node[NODE_BYTES] = nbytes;
    *bounds = (Bounds){offset, offset + nbytes, offset};
    return node;
}

/* Repeats `node` along the axes from `first` to before `end`, and returns the outermost node. */
static inline int64_t *encode_axes(int64_t *node, const Axes *axes, int first, int end,
                                   Bounds *bounds)
{
    for (int i = end; i-- > first;) {
        int64_t count = axes->shape[i], step = axes->strides[i], nbytes = node[NODE_BYTES];
        if (count == 1)
            continue;
        if (node[NODE_KIND] != NODE_RUN || step != nbytes) {
            node -= NODE_DATA + 1;
            node[NODE_KIND] = NODE_STRIDE;
            node[NODE_COUNT] = count;
            node[NODE_DATA] = step;
        }
        node[NODE_BYTES] = nbytes * count;
        *(step < 0 ? &bounds->low : &bounds->high) += (count - 1) * step;
        bounds->grain |= step;
    }
    return node;
}

/* Gives a strided end its normal form. Returns the end's number of bytes. */
static inline int64_t encode(End *end)
{
    if (!end->code) {
        int64_t *node = encode_element(end->own_code + STRIDED_CODE_WORDS, end->axes.offset,
                                       element_bytes(end->element), &end->bounds);
        node = encode_axes(node, &end->axes, 0, end->axes.count, &end->bounds);
        *--node = end->axes.offset;
        end->code = node;
        end->words = end->own_code + STRIDED_CODE_WORDS - node;
    }
    return form_bytes(end->code);
}

/* Whether each element of an encoded end lies on a multiple of its size, a power of two. */
static inline bool is_aligned(const End *end)
{
    return !(((int64_t)(uintptr_t)end->base | end->bounds.grain) &
             (element_bytes(end->element) - 1));
}

static inline Place start_of(const End *end) { return (Place){end->base, end->code, 0}; }

/* An operation between encoded ends, the second on a rank that is not mapped. False if that one's
 * form is too long for a message: Python then names it, so that it is sent only once. */
static inline bool describe_far(Operation *operation, OperationKind kind, const End *here,
                                const End *there, const StorageBase *storage)
{
    *operation = (Operation){
        .kind = kind,
        .rank = storage->rank,
        .nbytes = form_bytes(there->code),
        .here = start_of(here),
        .here_words = here->words <= STRIDED_CODE_WORDS ? here->words : 0,
        .key = storage->key,
        .there = start_of(there),
        .there_words = there->words,
        .slot = NO_SLOT,
        .amount = 1,
    };
    return there->words <= storage->messenger->messenger.inline_words;
}

/* A rank that polls mapped memory may be waiting for what a distant rank is sending it, or for one
 * that needs its answer on another team. False on an error. */
static inline bool serve_far_peers(const StorageBase *storage)
{
    if (storage->team)
        poll_now_and_then();
    return !storage->messenger || !storage->address || serve_once(storage->messenger);
}
