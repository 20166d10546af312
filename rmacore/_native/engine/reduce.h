/* Reductions: each arriving element is combined with its target. */
#pragma once

#include "form.h"

/* rmacore/toolkit/_memory.py has the same orders, and says which pairs of them exist. */
enum { OP_NONE, OP_SUM, OP_MIN, OP_MAX, OP_PROD, OP_AND, OP_OR, OP_XOR, OP_DIVIDE, OP_COUNT };
enum {
    TYPE_I8, TYPE_I16, TYPE_I32, TYPE_I64, TYPE_U8, TYPE_U16, TYPE_U32, TYPE_U64,
    TYPE_F16, TYPE_BF16, TYPE_F32, TYPE_F64, TYPE_LONG_DOUBLE,
    /* For products alone: a complex sum is two real ones. */
    TYPE_C64, TYPE_C128, TYPE_COMPLEX_LONG_DOUBLE,
    TYPE_TIMEDELTA,
};

/* A reduction is numbered type * OP_COUNT + op. Add this if nobody else touches its targets. */
#define NOT_ATOMIC 0x1000

/* Elements are taken in order, and targets may repeat. Unless the reduction is NOT_ATOMIC, targets
 * are aligned, and each is updated atomically if it has 64 bits or fewer. */
void reduce_rows(Row target, Row source, int64_t count, int64_t length, int reduction);
/* The same for one run, never atomically. */
void fold_run(char *target, const char *source, int64_t length, int reduction);
