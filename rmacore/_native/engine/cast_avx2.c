#include "cast_avx2.h"

#ifdef __x86_64__
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,f16c")))

AVX2 INLINE __m256 load(const char *source) { return _mm256_loadu_ps((const float *)source); }
AVX2 INLINE __m256 either_is_nan(__m256 a, __m256 b) { return _mm256_cmp_ps(a, b, _CMP_UNORD_Q); }

/* The top half of each is the nearest bfloat16, and of two such the even one. */
AVX2 INLINE __m256i rounded(__m256 singles)
{
    __m256i bits = _mm256_castps_si256(singles);
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    return _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
}

AVX2 int64_t halves_by_avx2(char *target, const char *source, int64_t count)
{
    int64_t done = 0;
    for (; done + 8 <= count; done += 8) {
        __m256 given = load(source + 4 * done);
        if (_mm256_movemask_ps(either_is_nan(given, given)))
            break;
        __m128i made = _mm256_cvtps_ph(given, _MM_FROUND_TO_NEAREST_INT);
        _mm_storeu_si128((__m128i *)(target + 2 * done), made);
    }
    return done;
}

AVX2 int64_t bfloats_by_avx2(char *target, const char *source, int64_t count)
{
    int64_t done = 0;
    for (; done + 16 <= count; done += 16) {
        __m256 first = load(source + 4 * done), second = load(source + 4 * done + 32);
        if (_mm256_movemask_ps(either_is_nan(first, second)))
            break;
        /* Packing interleaves the halves of the two vectors. */
        __m256i packed = _mm256_packus_epi32(_mm256_srli_epi32(rounded(first), 16),
                                             _mm256_srli_epi32(rounded(second), 16));
        _mm256_storeu_si256((__m256i *)(target + 2 * done), _mm256_permute4x64_epi64(packed, 0xd8));
    }
    return done;
}

/* Eight rows of eight 32-bit elements. */
AVX2 INLINE void store_transposed(char *target, int64_t target_step, __m256i *pairs)
{
    __m256i mixed[8];
    for (int i = 0; i < 8; i += 2) {
        mixed[i] = _mm256_unpacklo_epi32(pairs[i], pairs[i + 1]);
        mixed[i + 1] = _mm256_unpackhi_epi32(pairs[i], pairs[i + 1]);
    }
    for (int i = 0; i < 8; i += 2) {
        int from = (i & 4) + (i >> 1 & 1);
        pairs[i] = _mm256_unpacklo_epi64(mixed[from], mixed[from + 2]);
        pairs[i + 1] = _mm256_unpackhi_epi64(mixed[from], mixed[from + 2]);
    }
    for (int i = 0; i < 4; i++) {
        _mm256_storeu_si256((__m256i *)(target + i * target_step),
                            _mm256_permute2x128_si256(pairs[i], pairs[i + 4], 0x20));
        _mm256_storeu_si256((__m256i *)(target + (i + 4) * target_step),
                            _mm256_permute2x128_si256(pairs[i], pairs[i + 4], 0x31));
    }
}

/* Sixteen rows of sixteen singles. Each two rows are joined into one of 32-bit pairs, which leaves
 * two squares of those to transpose. Returns where NaNs were. */
AVX2 INLINE __m256 transpose_block(char *target, int64_t target_step, const char *source,
                                   int64_t source_step)
{
    __m256i pairs[2][8];
    __m256 nans = _mm256_setzero_ps();
    for (int i = 0; i < 8; i++, source += 2 * source_step) {
        for (int half = 0; half < 2; half++) {
            __m256 upper = load(source + 32 * half), lower = load(source + 32 * half + source_step);
            nans = _mm256_or_ps(nans, either_is_nan(upper, lower));
            pairs[half][i] =
                _mm256_blend_epi16(_mm256_srli_epi32(rounded(upper), 16), rounded(lower), 0xaa);
        }
    }
    store_transposed(target, target_step, pairs[0]);
    store_transposed(target + 8 * target_step, target_step, pairs[1]);
    return nans;
}

/* It follows a band of source rows to their ends, and meanwhile fetches the next band in the order
 * of its memory. A last block overlaps the one before it. */
AVX2 bool transposed_bfloats_by_avx2(char *target, const char *source, Loop outer, Loop inner)
{
    const int64_t side = LEAST_TRANSPOSED;
    __m256 nans = _mm256_setzero_ps();
    for (int64_t j = 0; j < inner.count; j += side) {
        int64_t row = min64(j, inner.count - side), fetched = 0;
        const char *ahead = source + (j + side) * inner.source_step;
        for (int64_t i = 0; i < outer.count; i += side) {
            for (int line = 0; line < side; line++) {
                __builtin_prefetch(ahead + fetched, 0, 2);
                if ((fetched += LINE) >= 4 * outer.count)
                    fetched = 0, ahead += inner.source_step;
            }
            int64_t column = min64(i, outer.count - side);
            __m256 found =
                transpose_block(target + column * outer.target_step + 2 * row, outer.target_step,
                                source + 4 * column + row * inner.source_step, inner.source_step);
            nans = _mm256_or_ps(nans, found);
        }
    }
    return !_mm256_movemask_ps(nans);
}
#endif
