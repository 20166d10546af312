/* Sum, min and max into aligned elements, each updated atomically if it has 64 bits or fewer. */
#pragma once

#include "form.h"

/* rmacore/toolkit/_memory.py has the same orders. */
enum { OP_NONE, OP_SUM, OP_MIN, OP_MAX, OP_COUNT };
enum {
    TYPE_I8, TYPE_I16, TYPE_I32, TYPE_I64, TYPE_U8, TYPE_U16, TYPE_U32, TYPE_U64,
    TYPE_F16, TYPE_BF16, TYPE_F32, TYPE_F64, TYPE_LONG_DOUBLE,
};

/* `reduction` is type * OP_COUNT + op. Elements are taken in order, and targets may repeat. */
void reduce_rows(Row target, Row source, int64_t count, int64_t length, int reduction);
/* The same for one run of a target that nobody else can reach, which needs no atomics. */
void fold_run(char *target, const char *source, int64_t length, int reduction);
