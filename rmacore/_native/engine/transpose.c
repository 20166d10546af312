#include "transpose.h"

#include <string.h>

/* A tile's rows use whole lines and few pages on both sides, and it stays in the first cache. */
#define TILE_ROW_BYTES 256
#define TILE_ROWS 64

static const Loop once = {1, 0, 0};

static void transpose_by_tiles(char *target, const char *source, Loop outer, Loop inner,
                               int64_t length, bool streaming)
{
    /* Padded, so that a column of it does not fall into one cache set. */
    enum { PITCH = TILE_ROW_BYTES + LINE };
    _Alignas(LINE) char tile[TILE_ROWS * PITCH];
    int64_t columns = TILE_ROW_BYTES / length;
    /* The first tile ends on a line of the target, so that the others begin on one. */
    int64_t first = columns - (int64_t)((uintptr_t)target % LINE) / length;

    for (int64_t j = 0, width = first; j < inner.count; j += width, width = columns) {
        width = min64(width, inner.count - j);
        for (int64_t i = 0; i < outer.count; i += TILE_ROWS) {
            int64_t height = min64(TILE_ROWS, outer.count - i);
            const char *corner = source + i * outer.source_step + j * inner.source_step;
            /* The next tile is below this one, or at the top of the next columns. */
            int64_t to_next = i + height < outer.count
                                  ? height * outer.source_step
                                  : width * inner.source_step - i * outer.source_step;
            for (int64_t column = 0; column < width; column++) {
                const char *from = corner + column * inner.source_step;
                for (int64_t row = 0; row < min64(TILE_ROWS, outer.count); row += LINE / length)
                    __builtin_prefetch(from + to_next + row * outer.source_step);
                copy_plane(tile + column * length, from, once,
                           (Loop){height, PITCH, outer.source_step}, length, false);
            }
            copy_plane(target + i * outer.target_step + j * length, tile, once,
                       (Loop){height, outer.target_step, PITCH}, width * length, streaming);
        }
    }
}

#ifdef __SSE2__
#include <emmintrin.h>

INLINE __m128i gather(const char *source, int64_t step, int length)
{
    if (length == 16)
        return _mm_loadu_si128((const __m128i *)source);
    if (length == 8)
        return _mm_unpacklo_epi64(_mm_loadl_epi64((const __m128i *)source),
                                  _mm_loadl_epi64((const __m128i *)(source + step)));
    int32_t words[4];
    for (int i = 0; i < 4; i++)
        memcpy(&words[i], source + i * step, sizeof *words);
    return _mm_set_epi32(words[3], words[2], words[1], words[0]);
}

/* Follows a band of source rows to their ends, few enough for the hardware to prefetch, and
 * streams a line or two to each row of the target. Each row's bands start on its own lines. */
INLINE void transpose_by_bands(char *target, const char *source, Loop outer, Loop inner, int length)
{
    /* Rows a large power of two apart compete for one cache set, so fewer are read at once. */
    bool competing = inner.source_step % 2048 == 0;
    const int64_t per_line = LINE / length, band = competing && per_line <= 8 ? 8 : 16;
    for (int64_t j = 0; j < inner.count + per_line; j += band) {
        for (int64_t i = 0; i < outer.count; i++) {
            char *to = target + i * outer.target_step;
            const char *from = source + i * outer.source_step;
            int64_t begin = j - (int64_t)((uintptr_t)to % LINE) / length, end = begin + band;
            /* The next band's lines go to the second-level cache, a few with each row. */
            for (int64_t k = i % per_line; !competing && k < band; k += per_line)
                __builtin_prefetch(from + (j + band + k) * inner.source_step, 0, 2);
            if (begin >= 0 && end <= inner.count) {
                for (int64_t k = begin; k < end; k += 16 / length)
                    _mm_stream_si128((__m128i *)(to + k * length),
                                     gather(from + k * inner.source_step, inner.source_step, length));
                continue;
            }
            for (int64_t k = begin < 0 ? 0 : begin; k < min64(end, inner.count); k++)
                memcpy(to + k * length, from + k * inner.source_step, (size_t)length);
        }
    }
}

/* Eight rows of eight 2-byte elements, by three rounds of interleaving. */
INLINE void transpose_square(char *target, int64_t target_step, const char *source,
                             int64_t source_step)
{
    __m128i rows[8], mixed[8];
    for (int i = 0; i < 8; i++)
        rows[i] = _mm_loadu_si128((const __m128i *)(source + i * source_step));
#pragma GCC unroll 3
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < 4; i++) {
            mixed[2 * i] = _mm_unpacklo_epi16(rows[i], rows[i + 4]);
            mixed[2 * i + 1] = _mm_unpackhi_epi16(rows[i], rows[i + 4]);
        }
        memcpy(rows, mixed, sizeof rows);
    }
    for (int i = 0; i < 8; i++)
        _mm_storeu_si128((__m128i *)(target + i * target_step), rows[i]);
}

/* For 2-byte elements that are adjacent in the source, at least eight each way. A last square
 * overlaps the one before it. */
static void transpose_by_squares(char *target, const char *source, Loop outer, Loop inner)
{
    for (int64_t band = 0; band < inner.count; band += TILE_ROWS) {
        for (int64_t i = 0; i < outer.count; i += 8) {
            int64_t row = min64(i, outer.count - 8);
            for (int64_t j = band; j < min64(band + TILE_ROWS, inner.count); j += 8) {
                int64_t column = min64(j, inner.count - 8);
                transpose_square(target + row * outer.target_step + 2 * column, outer.target_step,
                                 source + 2 * row + column * inner.source_step, inner.source_step);
            }
        }
    }
}

static bool stream_transposed(char *target, const char *source, Loop outer, Loop inner,
                              int64_t length)
{
    if (((uintptr_t)target | (uintptr_t)outer.target_step) % (uintptr_t)length)
        return false;
    if (length == 4)
        transpose_by_bands(target, source, outer, inner, 4);
    else if (length == 8)
        transpose_by_bands(target, source, outer, inner, 8);
    else if (length == 16)
        transpose_by_bands(target, source, outer, inner, 16);
    return length == 4 || length == 8 || length == 16;
}
#endif

void transpose_plane(char *target, const char *source, Loop outer, Loop inner, int64_t length,
                     bool streaming)
{
#ifdef __SSE2__
    if (streaming && stream_transposed(target, source, outer, inner, length))
        return;
    if (length == 2 && outer.source_step == 2 && min64(outer.count, inner.count) >= 8) {
        transpose_by_squares(target, source, outer, inner);
        return;
    }
#endif
    transpose_by_tiles(target, source, outer, inner, length, streaming);
}
