#include "cast.h"

#include "cast_avx2.h"
#include "floats.h"

/* A source is fetched this far ahead, in pieces of this many elements. */
#define PREFETCH_BYTES 2048
#define PIECE 256

/* Unlike a reduction, astype keeps the sign of a NaN. */
INLINE uint16_t single_to_bfloat(uint32_t bits)
{
    uint32_t nan = (bits & 0x80000000) | 0x7fc00000, rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (uint16_t)(((int32_t)(bits & 0x7fffffff) > 0x7f800000 ? nan : rounded) >> 16);
}

/* NumPy keeps the top of a NaN's payload too, and sets its last bit if that is all zeros. */
INLINE uint16_t single_to_half(uint32_t bits)
{
    if (!isnan(float_from_bits(bits)))
        return to_half(float_from_bits(bits));
    uint32_t payload = bits >> 13 & 0x3ff;
    return (uint16_t)((bits >> 16 & 0x8000) | 0x7c00 | payload | !payload);
}

/* Rounds towards zero, and sets the last bit if that lost anything. */
INLINE uint32_t double_to_odd_single(double value)
{
    if (isnan(value)) {
        uint64_t bits;
        memcpy(&bits, &value, sizeof bits);
        return (uint32_t)(bits >> 32 & 0x80000000) | (bits >> 29 & 0x7fffffff) | (bits << 35 != 0);
    }
    float nearest = (float)value;
    return (float_to_bits(nearest) - (fabsf(nearest) > fabs(value))) | (nearest != value);
}

#define CONVERT(From, To, RESULT)                                                                  \
    for (int64_t i = 0; i < count; i++) {                                                          \
        From given;                                                                                \
        memcpy(&given, source + i * (int64_t)sizeof(From), sizeof given);                          \
        To made = (RESULT);                                                                        \
        memcpy(target + i * (int64_t)sizeof(To), &made, sizeof made);                              \
    }

#define LOOK_UP(From, To, INDEX) CONVERT(From, To, ((const To *)table)[INDEX])
#define LOOK_UP_WHOLE(From)                                                                        \
    switch (target_size) {                                                                         \
    case 1:  LOOK_UP(From, uint8_t, given) break;                                                  \
    case 2:  LOOK_UP(From, uint16_t, given) break;                                                 \
    case 4:  LOOK_UP(From, uint32_t, given) break;                                                 \
    default: LOOK_UP(From, uint64_t, given)                                                        \
    }

INLINE void look_up(char *restrict target, const char *restrict source, int64_t count,
                    int64_t source_size, int64_t target_size, const void *table)
{
    switch (source_size) {
    case 1:  LOOK_UP_WHOLE(uint8_t) break;
    case 2:  LOOK_UP_WHOLE(uint16_t) break;
    case 4:  LOOK_UP(uint32_t, uint8_t, given >> 16 | (given << 16 != 0)) break;
    default: LOOK_UP(uint64_t, uint8_t, given >> 46 | (given << 18 != 0))
    }
}

INLINE void round_to_singles(char *restrict target, const char *restrict source, int64_t count,
                             int64_t rounding)
{
    if (rounding == FIRST_TO_NEAREST)
        CONVERT(double, float, (float)given)
    else
        CONVERT(double, uint32_t, double_to_odd_single(given))
}

INLINE void convert_piece(char *restrict target, const char *restrict source, int64_t count,
                          const Cast *cast, bool by_avx2)
{
    int64_t source_size = cast->first ? (int64_t)sizeof(float) : cast->source_size;
#ifdef __x86_64__
    int64_t done = !by_avx2                                ? 0
                   : cast->method == CAST_SINGLE_TO_HALF   ? halves_by_avx2(target, source, count)
                   : cast->method == CAST_SINGLE_TO_BFLOAT ? bfloats_by_avx2(target, source, count)
                                                           : 0;
    target += 2 * done, source += 4 * done, count -= done;
#else
    (void)by_avx2;
#endif
    switch (cast->method) {
    case CAST_SINGLE_TO_BFLOAT: CONVERT(uint32_t, uint16_t, single_to_bfloat(given)) break;
    case CAST_SINGLE_TO_HALF:   CONVERT(uint32_t, uint16_t, single_to_half(given)) break;
    case CAST_SINGLE_TO_DOUBLE: CONVERT(float, double, given) break;
    case CAST_BFLOAT_TO_SINGLE: CONVERT(uint16_t, uint32_t, (uint32_t)given << 16) break;
    case CAST_DOUBLE_TO_SINGLE: CONVERT(double, float, (float)given) break;
    default: look_up(target, source, count, source_size, cast->target_size, cast->table);
    }
}

INLINE void convert(char *target, const char *source, int64_t count, const Cast *cast, bool by_avx2)
{
    char singles[PIECE * sizeof(float)];
    for (; count > 0; count -= PIECE) {
        for (int64_t line = 0; count > PIECE && line < PIECE * cast->source_size; line += LINE)
            __builtin_prefetch(source + PREFETCH_BYTES + line);
        if (cast->first)
            round_to_singles(singles, source, min64(count, PIECE), cast->first);
        convert_piece(target, cast->first ? singles : source, min64(count, PIECE), cast, by_avx2);
        target += PIECE * cast->target_size;
        source += PIECE * cast->source_size;
    }
}

#ifdef __x86_64__
/* The same loops, for the compiler to turn into vectors twice as wide. */
__attribute__((target("avx2"))) static void convert_by_avx2(char *target, const char *source,
                                                            int64_t count, const Cast *cast)
{
    convert(target, source, count, cast, true);
}
#endif

void cast_elements(char *target, const char *source, int64_t count, const Cast *cast)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        convert_by_avx2(target, source, count, cast);
        return;
    }
#endif
    convert(target, source, count, cast, false);
}
