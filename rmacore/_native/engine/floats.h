/* The bits of floats, and the 16-bit types that C lacks. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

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

/* Floats near 0.5 are as far apart as subnormal halves, so adding 0.5 rounds to one of those. */
static inline uint16_t to_half(float value)
{
    float size = fabsf(value);
    uint32_t magnitude = isnan(value)      ? 0x7e00
                         : size >= 0x1p16f ? 0x7c00
                         : size < 0x1p-14f ? float_to_bits(size + 0.5f) - float_to_bits(0.5f)
                                           : round_off(float_to_bits(size) - (112u << 23), 13);
    return (uint16_t)(magnitude | (signbit(value) ? 0x8000 : 0));
}
