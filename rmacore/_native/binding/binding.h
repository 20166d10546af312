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

#include "engine/wait.h"

/* A native wait returns this often, so that Python can see signals and dead peers. */
#define SLICE_SECONDS 0.05
/* A shorter copy ends before another thread could have taken the GIL. */
#define GIL_BYTES (64 << 10)

#define AS_METHOD(function) ((PyCFunction)(void (*)(void))(function))
#define AS_POINTER(address) ((void *)(uintptr_t)(address))

/* The base of rmacore's Flag, which fills in these fields and owns what they point to. */
typedef struct {
    PyObject_HEAD
    long long team;  /* tells the teams of a process apart */
    long long rank;
    long long table; /* the address of a MappedCounter for each rank; 0 once closed */
    double timeout;
} FlagBase;

typedef struct {
    Counter *counter; /* NULL if it is not mapped */
    Doorbell *bell;
} MappedCounter;

/* A rank's part of a window, or an array of the application. */
typedef struct {
    PyObject_HEAD
    long long team; /* 0 for the application's array */
    long long rank;
    long long address; /* 0 unless the engine may reach it now */
    char here, writable, closed;
} PortBase;

/* Higher ranks of arrays take the Python path. */
#define REGION_MAX_AXES 8

typedef struct {
    int count;
    int64_t offset;
    int64_t shape[REGION_MAX_AXES], strides[REGION_MAX_AXES];
} Axes;

typedef enum {
    REGION_OPAQUE,  /* only Python knows it */
    REGION_STRIDED, /* `axes` says all, and elements have no gaps */
    REGION_CODED,   /* `code` is its form, and `axes` has its shape */
    REGION_TYPED,   /* `code` is its form, and any shape fits */
} RegionKind;

typedef struct {
    PyObject_HEAD
    PortBase *port;
    PyObject *element;   /* a dtype, or the signature of mixed types: equal ones may be copied */
    PyObject *selection; /* Python's description; None until it is needed */
    PyObject *code;
    PyObject *sender; /* the latest put's flag and the backend's short way for it, if any */
    RegionKind kind;
    bool dense;    /* elements have no gaps, so an array of them can be copied whole */
    bool distinct; /* it is known to name no byte twice */
    int64_t low, high;
    Axes axes;
} RegionBase;

extern PyTypeObject *flag_type, *port_type, *region_type;
extern PyType_Spec flag_spec, port_spec, region_spec, mapping_spec, program_spec, mailboxes_spec;

/* How many transports and runs of this process need Python to make progress. */
extern long python_servers;
extern long live_mappings;

/* How long a native wait may take. If Python has work of its own to do, it only gets a turn. */
static inline double one_slice(double seconds)
{
    return python_servers ? 0 : seconds < SLICE_SECONDS ? seconds : SLICE_SECONDS;
}

/* Fills `values` by position or by name, leaving None elsewhere. Names are interned strings.
 * False, with no error set, for anything unusual: the Python fallback then explains it. */
static inline bool parse_quickly(PyObject *const *args, Py_ssize_t count, PyObject *keywords,
                                 PyObject *const *names, Py_ssize_t total, PyObject **values)
{
    if (count != 1)
        return false;
    values[0] = args[0];
    for (Py_ssize_t i = 1; i < total; i++)
        values[i] = Py_None;
    for (Py_ssize_t given = keywords ? Py_SIZE(keywords) : 0; given--;) {
        PyObject *name = PyTuple_GetItem(keywords, given);
        Py_ssize_t i = 1;
        while (i < total && names[i] != name)
            i++;
        if (i == total)
            return false;
        values[i] = args[count + given];
    }
    return true;
}

/* Calls self.<name> with the same arguments. */
PyObject *fall_back(PyObject *self, const char *name, PyObject *const *args, Py_ssize_t count,
                    PyObject *keywords);
void free_instance(PyObject *self);

extern PyObject *flag_wait_names[3], *region_put_names[4];

/* Applies integers, slices, `...` and None. False, with no error set, for anything else. */
bool index_axes(const Axes *axes, PyObject *index, Axes *result);
PyObject *region_put(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords);
PyObject *region_try_get(PyObject *self, PyObject *const *args, Py_ssize_t count);
PyObject *allreduce_entry(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *allreduce_result(PyObject *module, PyObject *const *args, Py_ssize_t count);
