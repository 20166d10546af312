/* The engine's numbers for the names of ops and for NumPy's types. */
#pragma once

#include "binding.h"

#include "engine/reduce.h"

/* OP_NONE for anything that is not the name of one. */
static inline int read_op(PyObject *op)
{
    static const char *const names[] = {
        [OP_SUM] = "sum", [OP_MIN] = "min", [OP_MAX] = "max", [OP_PROD] = "prod",
        [OP_AND] = "and", [OP_OR] = "or",   [OP_XOR] = "xor"};
    for (int number = OP_SUM; PyUnicode_CheckExact(op) && number <= OP_XOR; number++)
        if (!PyUnicode_CompareWithASCIIString(op, names[number]))
            return number;
    return OP_NONE;
}

static inline bool is_bitwise(int op) { return op == OP_AND || op == OP_OR || op == OP_XOR; }

/* The number of a reduction of integers or reals, or of a complex sum. 0 for any other. */
static inline int reduction_of(int op, PyArray_Descr *dtype)
{
    int number = dtype->type_num, size = (int)PyDataType_ELSIZE(dtype), type;
    if (op == OP_NONE || !PyArray_ISNBO(dtype->byteorder))
        return 0;
    if (PyTypeNum_ISINTEGER(number)) {
        type = (PyTypeNum_ISSIGNED(number) ? TYPE_I8 : TYPE_U8) + __builtin_ctz((unsigned)size);
        return type * OP_COUNT + op;
    }
    if (PyTypeNum_ISCOMPLEX(number) && op == OP_SUM)
        size /= 2;
    else if (!PyTypeNum_ISFLOAT(number) || is_bitwise(op))
        return 0;
    type = size == 2 ? TYPE_F16 : size == 4 ? TYPE_F32 : size == 8 ? TYPE_F64 : TYPE_LONG_DOUBLE;
    return type * OP_COUNT + op;
}
