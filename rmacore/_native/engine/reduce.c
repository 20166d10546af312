#include "reduce.h"

#include <stdatomic.h>
#include <string.h>

#include "floats.h"
#include "kernels.h"

/* Not C's own complex product, which treats infinities specially. `volatile` keeps the compiler from
 * fusing a multiplication with an addition, which would give other bits on other machines. */
#define DEFINE_COMPLEX(Complex, Real, multiply)                                                    \
    typedef struct {                                                                               \
        Real real, imag;                                                                           \
    } Complex;                                                                                     \
    static inline Complex multiply(Complex a, Complex b)                                           \
    {                                                                                              \
        volatile Real rr = a.real * b.real, ii = a.imag * b.imag;                                  \
        volatile Real ri = a.real * b.imag, ir = a.imag * b.real;                                  \
        return (Complex){rr - ii, ri + ir};                                                        \
    }

DEFINE_COMPLEX(Complex64, float, multiply_complex64)
DEFINE_COMPLEX(Complex128, double, multiply_complex128)
DEFINE_COMPLEX(ComplexLong, long double, multiply_complex_long)

/* The same on the 64 bits of each number, which can be swapped atomically. */
static inline uint64_t multiply_complex64_bits(uint64_t a, uint64_t b)
{
    union {
        uint64_t bits;
        Complex64 value;
    } first = {a}, second = {b};
    first.value = multiply_complex64(first.value, second.value);
    return first.bits;
}

#define SAME(value) (value)
#define NOT_A_TIME INT64_MIN
#define EITHER_IS_NOT_A_TIME ((old == NOT_A_TIME) | (given == NOT_A_TIME))

/* A peer has usually just read a target. Asking for its lines early, and to own, spares each a
 * second trip between the cores. So a long run is done in pieces, prefetching this far ahead. */
#define PIECE_BYTES 512
#define PREFETCH_BYTES 2048
#define LONG_RUN (16 << 10)

/* The loops. RESULT is an expression in `old`, the target's element, and `given`, the source's. */

#define FOR_EACH_ELEMENT(Stored, BODY)                                                             \
    for (int64_t i = 0; i < count; i++) {                                                          \
        char *to = row_at(target, i);                                                              \
        const char *from = row_at(source, i);                                                      \
        for (int64_t line = 0; prefetching && line < PIECE_BYTES; line += LINE)                    \
            __builtin_prefetch(to + PREFETCH_BYTES + line, 1);                                     \
        for (int64_t done = 0; done < length; done += (int64_t)sizeof(Stored)) {                   \
            Stored given;                                                                          \
            memcpy(&given, from + done, sizeof given);                                             \
            BODY                                                                                   \
        }                                                                                          \
    }

#define PLAIN(Stored, RESULT)                                                                      \
    FOR_EACH_ELEMENT(Stored, {                                                                     \
        Stored old;                                                                                \
        memcpy(&old, to + done, sizeof old);                                                       \
        old = RESULT;                                                                              \
        memcpy(to + done, &old, sizeof old);                                                       \
    })

/* Relaxed is enough: the signal that follows a reduction orders it. */
#define BY_COMPARE_SWAP(Stored, RESULT)                                                            \
    if (atomic)                                                                                    \
        FOR_EACH_ELEMENT(Stored, {                                                                 \
            _Atomic Stored *element = (_Atomic Stored *)(to + done);                               \
            Stored old = atomic_load_explicit(element, memory_order_relaxed);                      \
            while (!atomic_compare_exchange_weak_explicit(                                         \
                element, &old, (Stored)(RESULT), memory_order_relaxed, memory_order_relaxed)) {    \
            }                                                                                      \
        })                                                                                         \
    else                                                                                           \
        PLAIN(Stored, (Stored)(RESULT))

/* For the operators that have an atomic instruction of their own. */
#define BY_INSTRUCTION(Stored, name, OPERATOR)                                                     \
    if (atomic)                                                                                    \
        FOR_EACH_ELEMENT(Stored, {                                                                 \
            atomic_fetch_##name##_explicit((_Atomic Stored *)(to + done), given,                   \
                                           memory_order_relaxed);                                  \
        })                                                                                         \
    else                                                                                           \
        PLAIN(Stored, (Stored)(old OPERATOR given))

#define ORDER_INTEGERS(Integer)                                                                    \
    if (op == OP_MIN) {                                                                            \
        BY_COMPARE_SWAP(Integer, given < old ? given : old)                                        \
    } else {                                                                                       \
        BY_COMPARE_SWAP(Integer, given > old ? given : old)                                        \
    }

/* `1u` keeps narrow factors from becoming signed ints, whose product could overflow. */
#define REDUCE_UNSIGNED(Integer)                                                                   \
    switch (op) {                                                                                  \
    case OP_SUM:  BY_INSTRUCTION(Integer, add, +) break;                                           \
    case OP_AND:  BY_INSTRUCTION(Integer, and, &) break;                                           \
    case OP_OR:   BY_INSTRUCTION(Integer, or, |) break;                                            \
    case OP_XOR:  BY_INSTRUCTION(Integer, xor, ^) break;                                           \
    case OP_PROD: BY_COMPARE_SWAP(Integer, 1u * old * given) break;                                \
    default:      ORDER_INTEGERS(Integer)                                                          \
    }

/* As in NumPy, a NaN on either side wins a minimum or a maximum. */
#define PICK(WIDEN, BEATS)                                                                         \
    ((WIDEN(given) != WIDEN(given)) | (WIDEN(given) BEATS WIDEN(old)) ? given : old)

#define REDUCE_REALS(LOOP, Stored, WIDEN, NARROW)                                                  \
    switch (op) {                                                                                  \
    case OP_SUM:  LOOP(Stored, NARROW(WIDEN(old) + WIDEN(given))) break;                           \
    case OP_PROD: LOOP(Stored, NARROW(WIDEN(old) * WIDEN(given))) break;                           \
    case OP_DIVIDE: LOOP(Stored, NARROW(WIDEN(old) / WIDEN(given))) break;                         \
    case OP_MIN:  LOOP(Stored, PICK(WIDEN, <)) break;                                              \
    default:      LOOP(Stored, PICK(WIDEN, >))                                                     \
    }

INLINE void reduce(Row target, Row source, int64_t count, int64_t length, int reduction,
                   bool atomic, bool prefetching)
{
    int type = reduction / OP_COUNT, op = reduction % OP_COUNT;
    /* Only order depends on the sign. The rest wraps, which C promises of unsigned types alone. */
    if (type <= TYPE_I64 && op != OP_MIN && op != OP_MAX)
        type += TYPE_U8;

    switch (type) {
    case TYPE_I8:   ORDER_INTEGERS(int8_t) break;
    case TYPE_I16:  ORDER_INTEGERS(int16_t) break;
    case TYPE_I32:  ORDER_INTEGERS(int32_t) break;
    case TYPE_I64:  ORDER_INTEGERS(int64_t) break;
    case TYPE_U8:   REDUCE_UNSIGNED(uint8_t) break;
    case TYPE_U16:  REDUCE_UNSIGNED(uint16_t) break;
    case TYPE_U32:  REDUCE_UNSIGNED(uint32_t) break;
    case TYPE_U64:  REDUCE_UNSIGNED(uint64_t) break;
    case TYPE_F16:  REDUCE_REALS(BY_COMPARE_SWAP, uint16_t, from_half, to_half) break;
    case TYPE_BF16: REDUCE_REALS(BY_COMPARE_SWAP, uint16_t, from_bfloat, to_bfloat) break;
    case TYPE_F32:  REDUCE_REALS(BY_COMPARE_SWAP, float, SAME, SAME) break;
    case TYPE_F64:  REDUCE_REALS(BY_COMPARE_SWAP, double, SAME, SAME) break;
    case TYPE_LONG_DOUBLE: REDUCE_REALS(PLAIN, long double, SAME, SAME) break;
    case TYPE_C64:  BY_COMPARE_SWAP(uint64_t, multiply_complex64_bits(old, given)) break;
    case TYPE_C128: PLAIN(Complex128, multiply_complex128(old, given)) break;
    case TYPE_COMPLEX_LONG_DOUBLE: PLAIN(ComplexLong, multiply_complex_long(old, given)) break;
    case TYPE_TIMEDELTA:
        BY_COMPARE_SWAP(int64_t, EITHER_IS_NOT_A_TIME ? NOT_A_TIME
                                 : op == OP_SUM       ? (int64_t)((uint64_t)old + (uint64_t)given)
                                 : (op == OP_MIN) == (given < old) ? given : old)
        break;
    }
}

#if defined(__x86_64__)
/* The same loops, for the compiler to turn into vectors twice as wide. */
__attribute__((target("avx2,prfchw"))) static void
reduce_by_avx2(Row target, Row source, int64_t count, int64_t length, int reduction)
{
    if (count == 1 && length >= LONG_RUN) {
        int64_t pieces = (length - PREFETCH_BYTES) / PIECE_BYTES, done = pieces * PIECE_BYTES;
        target = (Row){row_at(target, 0), PIECE_BYTES, NULL};
        source = (Row){row_at(source, 0), PIECE_BYTES, NULL};
        reduce(target, source, pieces, PIECE_BYTES, reduction, false, true);
        target.base += done;
        source.base += done;
        length -= done;
    }
    reduce(target, source, count, length, reduction, false, false);
}
#endif

void reduce_rows(Row target, Row source, int64_t count, int64_t length, int reduction)
{
    if (!(reduction & NOT_ATOMIC))
        reduce(target, source, count, length, reduction, true, false);
#if defined(__x86_64__)
    else if (__builtin_cpu_supports("avx2"))
        reduce_by_avx2(target, source, count, length, reduction - NOT_ATOMIC);
#endif
    else
        reduce(target, source, count, length, reduction - NOT_ATOMIC, false, false);
}

void fold_run(char *target, const char *source, int64_t length, int reduction)
{
    Row to = {target, 0, NULL}, from = {(char *)source, 0, NULL};
    reduce_rows(to, from, 1, length, reduction | NOT_ATOMIC);
}
