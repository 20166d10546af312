/* What the files of the Python binding share. They convert arguments and call the engine. */
#pragma once

#include <Python.h>
#include <structmember.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL rmacore_numpy_api
#ifndef RMACORE_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

#include "engine/record.h"
#include "engine/wait.h"

/* A native wait returns this often, so that Python can see signals and dead peers. */
#define SLICE_SECONDS 0.05
/* A shorter copy ends before another thread could have taken the GIL. */
#define GIL_BYTES (64 << 10)

#define SHARING_GIL(nbytes, WORK)                                                                  \
    do {                                                                                           \
        PyThreadState *saved = (nbytes) < GIL_BYTES ? NULL : PyEval_SaveThread();                  \
        WORK;                                                                                      \
        if (saved)                                                                                 \
            PyEval_RestoreThread(saved);                                                           \
    } while (0)

static inline void transfer_sharing_gil(const Transfer *transfer)
{
    SHARING_GIL(transfer->nbytes, transfer_all(transfer));
}

#define AS_METHOD(function) ((PyCFunction)(void (*)(void))(function))
#define AS_POINTER(address) ((void *)(uintptr_t)(address))

typedef struct MessengerBase MessengerBase;

/* The base of rmacore's Flag, which fills in these fields and owns what they point to. */
typedef struct {
    PyObject_HEAD
    long long team;  /* tells the teams of a process apart */
    long long rank;
    /* The address of `rows` MappedCounters, from that of rank `first`; 0 once closed. Flags with one
     * slot on all ranks share a table, and their counters lie `offset` bytes beyond its own. */
    long long table, first, rows, offset;
    double timeout;
    char adds_natively; /* whatever was sent to a mapped rank is complete there */
    /* If the team spans nodes, and the engine may reach them. With `adds_natively`, it may then
     * raise the counter of any rank. */
    MessengerBase *messenger;
    long long seen; /* a value that this rank's counter is known to have reached */
} FlagBase;

typedef struct {
    Counter *counter; /* NULL if it is not mapped */
    Doorbell *bell;
} MappedCounter;

static inline MappedCounter flag_counter(const FlagBase *flag, long long rank)
{
    MappedCounter found = {NULL, NULL};
    if (flag->first <= rank && rank < flag->first + flag->rows)
        found = ((MappedCounter *)AS_POINTER(flag->table))[rank - flag->first];
    if (found.counter)
        found.counter = (Counter *)((char *)found.counter + flag->offset);
    return found;
}

/* A rank's part of a window, or an array of the application. */
typedef struct {
    PyObject_HEAD
    long long team; /* 0 for the application's array */
    long long rank;
    long long address;  /* 0 unless the engine may reach it now */
    long long doorbell; /* the owner's; 0 unless the engine may also do its atomics */
    MessengerBase *messenger; /* as for a flag. It serves for a rank that is not mapped */
    int key;                  /* of the window's segment */
    char here, writable, closed;
} StorageBase;

static inline bool is_far(const StorageBase *storage)
{
    return !storage->address && storage->messenger;
}

/* Higher ranks of arrays take the Python path. */
#define REGION_MAX_AXES 8

typedef struct {
    int count;
    int64_t offset;
    int64_t shape[REGION_MAX_AXES], strides[REGION_MAX_AXES];
} Axes;

typedef struct {
    int64_t low, high; /* no offset is less than `low`, and all are less than `high` */
    int64_t grain;     /* every element's offset is a multiple of its lowest set bit */
} Bounds;

typedef enum {
    REGION_OPAQUE,  /* only Python knows it */
    REGION_STRIDED, /* `axes` says all, and elements have no gaps */
    REGION_INDEXED, /* the same, but one axis goes by `table`; `table_code` holds its form */
    REGION_CODED,   /* `code` is its form, and `axes` has its shape */
    REGION_TYPED,   /* `code` is its form, and any shape fits */
} RegionKind;

typedef struct {
    PyObject_HEAD
    StorageBase *storage;
    PyObject *element;   /* a dtype, or the signature of mixed types: equal ones may be copied */
    PyObject *selection; /* Python's description; None until it is needed */
    PyObject *code;
    PyObject *sender; /* the latest put's flag and the backend's short way for it, if any */
    PyObject *checked; /* what Python's checks came to, by operation; NULL until there are any */
    RegionKind kind;
    bool dense;    /* elements have no gaps, so an array of them can be copied whole */
    bool distinct; /* it is known to name no byte twice */
    Axes axes;
    /* Unless it is opaque or strided: */
    const int64_t *words; /* its form */
    int64_t word_count;
    Bounds bounds;
    /* If it was indexed by arrays: */
    int64_t *table_code;
    const int64_t *table; /* an offset for each place on `table_axis` */
    int table_axis;
    bool may_be_distinct; /* it is distinct if the offsets are */
    int64_t uses;         /* in offsets */
} RegionBase;

extern PyTypeObject *flag_type, *storage_type, *region_type;
extern PyType_Spec flag_spec, storage_spec, region_spec, mapping_spec, program_spec, mailboxes_spec;
extern PyType_Spec router_spec, team_spec, schedule_spec, messenger_spec, link_lock_spec;
extern PyType_Spec buffers_spec, calls_spec;

/* How many transports and runs of this process need Python to make progress. */
extern long python_servers;
extern long live_mappings;

/* How long a native wait may take. If Python has work of its own to do, it only gets a turn. */
static inline double one_slice(double seconds)
{
    return python_servers ? 0 : seconds < SLICE_SECONDS ? seconds : SLICE_SECONDS;
}

/* Fills in the `values` that were given, the first `positional` by position or by name, and the
 * rest by name. Names are interned strings. False, with no error set, for anything unusual: the
 * Python fallback then explains it. */
static inline bool parse_arguments(PyObject *const *args, Py_ssize_t count, PyObject *keywords,
                                   PyObject *const *names, Py_ssize_t positional, Py_ssize_t total,
                                   PyObject **values)
{
    if (count > positional)
        return false;
    for (Py_ssize_t i = 0; i < count; i++)
        values[i] = args[i];
    for (Py_ssize_t given = keywords ? Py_SIZE(keywords) : 0; given--;) {
        PyObject *name = PyTuple_GetItem(keywords, given);
        Py_ssize_t i = count;
        while (i < total && names[i] != name)
            i++;
        if (i == total)
            return false;
        values[i] = args[count + given];
    }
    return true;
}

/* The same for one argument by position, and others that are None by default. */
static inline bool parse_quickly(PyObject *const *args, Py_ssize_t count, PyObject *keywords,
                                 PyObject *const *names, Py_ssize_t total, PyObject **values)
{
    for (Py_ssize_t i = 1; i < total; i++)
        values[i] = Py_None;
    return count == 1 && parse_arguments(args, count, keywords, names, 1, total, values);
}

/* Calls self.<name> with the same arguments. */
PyObject *fall_back(PyObject *self, const char *name, PyObject *const *args, Py_ssize_t count,
                    PyObject *keywords);
/* Calls self.<name> with the exception that is being raised. */
void tell_of_error(PyObject *self, const char *name);
void free_instance(PyObject *self);
PyObject *watch_system_exit(PyObject *module, PyObject *callback);

extern PyObject *flag_wait_names[3];
extern PyObject *region_put_names[4], *region_get_names[4], *region_accumulate_names[6];
extern PyObject *region_fetch_names[3], *team_allreduce_names[3];

/* Describes `region[index]` in `part`. False, perhaps with an error set, if Python must. */
bool index_region(RegionBase *part, const RegionBase *region, PyObject *index);
/* Whether an indexed region is sure to name no byte twice. */
bool table_is_distinct(const RegionBase *region);
/* An array of the region's shape and dtype. */
PyObject *new_array_like(const RegionBase *region);

typedef PyObject *Method(PyObject *self, PyObject *const *args, Py_ssize_t count,
                         PyObject *keywords);
Method region_put, region_get, region_accumulate, region_fetch_add, region_swap,
    region_compare_swap;

/* These take a Program. The second says whether its run has ended. */
void start_program(PyObject *program);
bool run_for_one_slice(PyObject *program, double seconds, bool begins);

PyObject *new_record(RecordHead head, int64_t rank, const void *value);
/* Merges `count` records of a team of `size`. `record_at` may fail, with an error set. */
typedef const char *(*RecordAt)(const void *source, int64_t index);
PyObject *merged_record(RecordAt record_at, const void *source, int64_t count, int64_t size);
PyObject *make_record(PyObject *module, PyObject *args);
PyObject *merge_records(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *allreduce_record(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *fill_holes(PyObject *module, PyObject *args);
PyObject *allreduce_result(PyObject *module, PyObject *const *args, Py_ssize_t count);
