#include "reduce.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "kernels.h"

static inline float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t float_to_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Drops the low `count` bits, rounding to nearest and ties to even. */
static inline uint32_t round_off(uint32_t bits, int count)
{
    return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

static inline float from_bfloat(uint16_t bits) { return float_from_bits((uint32_t)bits << 16); }

static inline uint16_t to_bfloat(float value)
{
    return isnan(value) ? 0x7fc0 : (uint16_t)round_off(float_to_bits(value), 16);
}

/* A half's exponent is biased by 112 less than a float's, and it has 13 bits less of fraction. */
static inline float from_half(uint16_t bits)
{
    uint32_t magnitude = bits & 0x7fffu;
    float value = magnitude >= 0x7c00  ? float_from_bits(0x7f800000 | magnitude << 13)
                  : magnitude >= 0x400 ? float_from_bits((magnitude << 13) + (112u << 23))
                                       : (float)magnitude * 0x1p-24f;
    return bits & 0x8000 ? -value : value;
}

/* Sums of halves are multiples of the least half, so a subnormal result is exact. */
static inline uint16_t to_half(float value)
{
    float size = fabsf(value);
    uint32_t magnitude = isnan(value)      ? 0x7e00
                         : size >= 0x1p16f ? 0x7c00
                         : size < 0x1p-14f ? (uint32_t)(size * 0x1p24f)
                                           : round_off(float_to_bits(size) - (112u << 23), 13);
    return (uint16_t)(magnitude | (signbit(value) ? 0x8000 : 0));
}

#define SAME(value) (value)

/* As in NumPy, a NaN on either side wins. */
#define COMBINE(op, old, given)                                                                    \
    ((op) == OP_SUM        ? (old) + (given)                                                       \
     : (given) != (given)  ? (given)                                                               \
     : (op) == OP_MIN      ? ((given) < (old) ? (given) : (old))                                   \
                           : ((given) > (old) ? (given) : (old)))

#define FOR_EACH_ELEMENT(Stored, BODY)                                                             \
    for (int64_t i = 0; i < count; i++) {                                                          \
        char *to = row_at(target, i);                                                              \
        const char *from = row_at(source, i);                                                      \
        for (int64_t done = 0; done < length; done += (int64_t)sizeof(Stored)) {                   \
            Stored given;                                                                          \
            memcpy(&given, from + done, sizeof given);                                             \
            BODY                                                                                   \
        }                                                                                          \
    }

/* Relaxed is enough: the signal that follows a reduction orders it. */
#define REDUCE(Stored, WIDEN, NARROW)                                                              \
    FOR_EACH_ELEMENT(Stored, {                                                                     \
        if (!shared) {                                                                             \
            Stored *own = (Stored *)(to + done);                                                   \
            *own = (Stored)NARROW(COMBINE(op, WIDEN(*own), WIDEN(given)));                         \
            continue;                                                                              \
        }                                                                                          \
        _Atomic Stored *element = (_Atomic Stored *)(to + done);                                   \
        Stored old = atomic_load_explicit(element, memory_order_relaxed);                          \
        while (!atomic_compare_exchange_weak_explicit(                                             \
            element, &old, (Stored)NARROW(COMBINE(op, WIDEN(old), WIDEN(given))),                  \
            memory_order_relaxed, memory_order_relaxed)) {                                         \
        }                                                                                          \
    })

INLINE void reduce(Row target, Row source, int64_t count, int64_t length, int type, int op,
                   bool shared)
{
    /* Signed sums wrap, which C promises only of unsigned ones. */
    if (op == OP_SUM && type <= TYPE_I64)
        type += TYPE_U8;

    switch (type) {
    case TYPE_I8:   REDUCE(int8_t, SAME, SAME) break;
    case TYPE_I16:  REDUCE(int16_t, SAME, SAME) break;
    case TYPE_I32:  REDUCE(int32_t, SAME, SAME) break;
    case TYPE_I64:  REDUCE(int64_t, SAME, SAME) break;
    case TYPE_U8:   REDUCE(uint8_t, SAME, SAME) break;
    case TYPE_U16:  REDUCE(uint16_t, SAME, SAME) break;
    case TYPE_U32:  REDUCE(uint32_t, SAME, SAME) break;
    case TYPE_U64:  REDUCE(uint64_t, SAME, SAME) break;
    case TYPE_F16:  REDUCE(uint16_t, from_half, to_half) break;
    case TYPE_BF16: REDUCE(uint16_t, from_bfloat, to_bfloat) break;
    case TYPE_F32:  REDUCE(float, SAME, SAME) break;
    case TYPE_F64:  REDUCE(double, SAME, SAME) break;
    case TYPE_LONG_DOUBLE:
        FOR_EACH_ELEMENT(long double, {
            long double *element = (long double *)(to + done);
            *element = COMBINE(op, *element, given);
        })
        break;
    }
}

void reduce_rows(Row target, Row source, int64_t count, int64_t length, int reduction)
{
    reduce(target, source, count, length, reduction / OP_COUNT, reduction % OP_COUNT, true);
}

void fold_run(char *target, const char *source, int64_t length, int reduction)
{
    Row to = {target, 0, NULL}, from = {(char *)source, 0, NULL};
    int type = reduction / OP_COUNT, op = reduction % OP_COUNT;
    /* Apart, so that the compiler turns sums into vector loops. */
    if (op == OP_SUM)
        reduce(to, from, 1, length, type, OP_SUM, false);
    else
        reduce(to, from, 1, length, type, op, false);
}
