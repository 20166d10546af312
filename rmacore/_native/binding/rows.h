/* The arrays of a router's call, as rows for the engine. */
#pragma once

#include "binding.h"
#include "engine/rows.h"

/* These take and make contiguous arrays of int64. */
static inline int64_t *numbers_of(PyObject *array) { return PyArray_DATA((PyArrayObject *)array); }
static inline int64_t length_of(PyObject *array) { return PyArray_DIM((PyArrayObject *)array, 0); }
PyObject *new_numbers(int64_t count);

/* `RouterEngine.sort`. */
PyObject *sort_rows(const Bins *bins, PyObject *dest_ranks, bool leaving_only);
/* `fill_holes`. */
PyObject *plan_filling(PyObject *holes, int64_t before, int64_t after);

/* One array, or a list or tuple of them, as a tuple. */
PyObject *as_arrays(PyObject *given);
/* What decides whether NumPy arrays are plain, and their label, as bytes. None unless each is a
 * NumPy array with `count` rows or, unless `exact`, more. */
PyObject *layout_key(PyObject *arrays, int64_t count, bool exact);
/* Whether NumPy arrays are writable and contiguous, with no byte in common. */
bool are_apart_and_writable(PyObject *arrays);
/* New arrays of `count` rows like those of NumPy's `arrays`. */
PyObject *new_arrays_like(PyObject *arrays, int64_t count);
/* Each item is a NumPy array, or the address and the bytes a row of adjacent rows on a GPU. */
void read_columns(PyObject *arrays, Column *columns);
