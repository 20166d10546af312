/* Atomic updates of aligned 32- and 64-bit integers, which give the old value back. */
#pragma once

#include <stdatomic.h>

#include "form.h"

/* Each is the first letter of its name in Python. */
typedef enum { FETCH_ADD = 'a', FETCH_SWAP = 's', FETCH_COMPARE_SWAP = 'c' } FetchOp;

#define RETURN_FETCHED(Integer)                                                                    \
    do {                                                                                           \
        _Atomic Integer *word = address;                                                           \
        Integer old = (Integer)expected;                                                           \
        if (op == FETCH_ADD)                                                                       \
            return atomic_fetch_add(word, (Integer)operand);                                       \
        if (op == FETCH_SWAP)                                                                      \
            return atomic_exchange(word, (Integer)operand);                                        \
        atomic_compare_exchange_strong(word, &old, (Integer)operand);                              \
        return old;                                                                                \
    } while (0)

static inline uint64_t fetch_word(void *address, int width, FetchOp op, uint64_t operand,
                                  uint64_t expected)
{
    if (width == 4)
        RETURN_FETCHED(uint32_t);
    RETURN_FETCHED(uint64_t);
}

/* Updates the integers of a form, in order. `values` has their operands, adjacent and aligned, and
 * receives their old values. `expected` is laid out alike, and is read by a compare-and-swap. */
void fetch_elements(Place target, int64_t nbytes, int width, FetchOp op, void *values,
                    const void *expected);
