#include "kernels.h"

#include <string.h>

#include "long_runs.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* Longer runs are worth a call each. */
#define SHORT_RUN 255
/* Beyond this, the misses at the start of a run no longer count either. */
#define LONGEST_PREFETCHED 16384
/* How many runs ahead to prefetch: enough to cover a miss to memory. */
#define PREFETCH_AHEAD 16
#define PREFETCH_ROWS_AHEAD 32
/* Whole lines in so long a list are likely to miss the page tables too, and are fetched earlier. */
#define LONG_LIST 1024
/* So few are likely to be in a cache, where fetching far ahead only evicts the nearer ones. */
#define FEW_RUNS 8192

/* Copies one run. `width` is a constant: the length itself if `exact`, else the size of two
 * moves, which may overlap. 0 is for long runs. */
INLINE void move(char *target, const char *source, int64_t length, int width, bool exact)
{
    if (exact) {
        memcpy(target, source, (size_t)width);
    } else if (!width) {
        copy_long_run(target, source, length);
    } else {
        memcpy(target, source, (size_t)width);
        memcpy(target + length - width, source + length - width, (size_t)width);
    }
}

/* Expands KERNEL(arguments..., width, exact) once for each class of run length. */
#define BY_LENGTH(length, KERNEL, ...)                                                             \
    do {                                                                                           \
        if ((length) == 8)              KERNEL(__VA_ARGS__, 8, true);                              \
        else if ((length) == 4)         KERNEL(__VA_ARGS__, 4, true);                              \
        else if ((length) == 16)        KERNEL(__VA_ARGS__, 16, true);                             \
        else if ((length) == 1)         KERNEL(__VA_ARGS__, 1, true);                              \
        else if ((length) < 4)          KERNEL(__VA_ARGS__, 2, false);                             \
        else if ((length) < 8)          KERNEL(__VA_ARGS__, 4, false);                             \
        else if ((length) < 16)         KERNEL(__VA_ARGS__, 8, false);                             \
        else if ((length) <= 32)        KERNEL(__VA_ARGS__, 16, false);                            \
        else if ((length) <= 64)        KERNEL(__VA_ARGS__, 32, false);                            \
        else if ((length) <= 128)       KERNEL(__VA_ARGS__, 64, false);                            \
        else if ((length) <= SHORT_RUN) KERNEL(__VA_ARGS__, 128, false);                           \
        else                            KERNEL(__VA_ARGS__, 0, false);                             \
    } while (0)

#ifdef __SSE2__
/* The whole line is loaded first. On Intel's processors a load between its stores is 15 times as
 * slow, if the target lies up to 16 bytes further into its page than the source. */
INLINE void stream_line(char *target, const char *source)
{
    __m128i parts[LINE / 16];
    for (int i = 0; i < LINE / 16; i++)
        parts[i] = _mm_loadu_si128((const __m128i *)source + i);
    for (int i = 0; i < LINE / 16; i++)
        _mm_stream_si128((__m128i *)target + i, parts[i]);
}

void finish_streaming(void) { _mm_sfence(); }
#else
INLINE void stream_line(char *target, const char *source) { memcpy(target, source, LINE); }

void finish_streaming(void) {}
#endif

/* Only whole lines are streamed: a part of one would be read back from memory. */
INLINE void stream_run(char *target, const char *source, int64_t length)
{
    int64_t done = min64((int64_t)(-(uintptr_t)target % LINE), length);
    if (done)
        memcpy(target, source, (size_t)done);
    for (; done + LINE <= length; done += LINE)
        stream_line(target + done, source + done);
    if (done < length)
        memcpy(target + done, source + done, (size_t)(length - done));
}

void copy_run(char *target, const char *source, int64_t length, bool streaming)
{
    if (streaming && length > SHORT_RUN)
        stream_run(target, source, length);
    else if (length > SHORT_RUN)
        copy_long_run(target, source, length);
    else if (length == 8)
        memcpy(target, source, 8);
    else
        memcpy(target, source, (size_t)length);
}

/* The two ends of each row, as in a periodic halo. One end's target shares a line with the other's
 * source, so single elements are both loaded before either is stored. */
INLINE void ends_kernel(char *to, const char *from, Loop rows, Loop ends, int64_t length, int width,
                        bool exact)
{
    for (; rows.count--; to += rows.target_step, from += rows.source_step) {
        char second[16];
        __builtin_prefetch(from + PREFETCH_ROWS_AHEAD * rows.source_step);
        if (exact)
            move(second, from + ends.source_step, length, width, exact);
        move(to, from, length, width, exact);
        move(to + ends.target_step, exact ? second : from + ends.source_step, length, width, exact);
    }
}

/* A function of its own, so that its loops keep everything in registers. */
__attribute__((noinline)) static void copy_ends(char *target, const char *source, Loop rows,
                                                Loop ends, int64_t length)
{
    BY_LENGTH(length, ends_kernel, target, source, rows, ends, length);
}

INLINE void plane_kernel(char *target, const char *source, Loop outer, Loop inner, int64_t length,
                         int width, bool exact)
{
    int64_t ahead = outer.count * inner.count > FEW_RUNS ? PREFETCH_AHEAD : PREFETCH_AHEAD / 4;
    for (; outer.count--; target += outer.target_step, source += outer.source_step) {
        char *to = target;
        const char *from = source;
#pragma GCC unroll 4
        for (int64_t left = inner.count; left > 0; left--) {
            /* Single elements need none: many of their loads are under way at once. */
            if (!exact && width >= 16)
                __builtin_prefetch(from + ahead * inner.source_step);
            move(to, from, length, width, exact);
            to += inner.target_step;
            from += inner.source_step;
        }
    }
}

void copy_plane(char *target, const char *source, Loop outer, Loop inner, int64_t length,
                bool streaming)
{
    if (!streaming || length <= SHORT_RUN) {
        if (inner.count == 2)
            copy_ends(target, source, outer, inner, length);
        else
            BY_LENGTH(length, plane_kernel, target, source, outer, inner, length);
        return;
    }
    for (int64_t i = 0; i < outer.count; i++)
        for (int64_t j = 0; j < inner.count; j++)
            stream_run(target + i * outer.target_step + j * inner.target_step,
                       source + i * outer.source_step + j * inner.source_step, length);
}

/* A small target is likely to be in a peer's cache, and a prefetch would fetch it twice: once
 * to read, and once to own. */
INLINE void listed_loop(Row target, Row source, int64_t count, int64_t length, bool large,
                        int width, bool exact)
{
    int64_t i = 0, ahead = width >= 32 && count > LONG_LIST ? 4 * PREFETCH_AHEAD : PREFETCH_AHEAD;
    for (; i + ahead < count; i++) {
        if (target.offsets && (large || !source.offsets))
            __builtin_prefetch(row_at(target, i + ahead), 1);
        if (source.offsets)
            __builtin_prefetch(row_at(source, i + ahead), 0);
        move(row_at(target, i), row_at(source, i), length, width, exact);
    }
    for (; i < count; i++)
        move(row_at(target, i), row_at(source, i), length, width, exact);
}

/* The branches only tell the compiler which side has offsets, so that no loop asks again. */
INLINE void listed_kernel(Row target, Row source, int64_t count, int64_t length, bool large,
                          int width, bool exact)
{
    Row strided_target = {target.base, target.step, NULL};
    Row strided_source = {source.base, source.step, NULL};
    if (target.offsets && source.offsets)
        listed_loop(target, source, count, length, large, width, exact);
    else if (target.offsets)
        listed_loop(target, strided_source, count, length, large, width, exact);
    else if (source.offsets)
        listed_loop(strided_target, source, count, length, large, width, exact);
}

/* The hardware cannot guess where the next run of a list begins, so it is fetched during this one.
 * Nothing is streamed: in an in-place permutation, each target has only just been read. */
static void copy_long_listed(Row target, Row source, int64_t count, int64_t length)
{
    for (int64_t i = 0; i < count; i++) {
        char *to = row_at(target, i);
        const char *from = row_at(source, i), *next = row_at(source, min64(i + 1, count - 1));
        /* This starts the walk of the page tables for a later run. */
        const char *later = row_at(source, min64(i + 3, count - 1));
        __builtin_prefetch(later, 0, 2);
        __builtin_prefetch(later + LINE, 0, 2);
        for (int64_t done = 0; done + LINE < length; done += LINE) {
            __builtin_prefetch(next + done, 0);
            memcpy(to + done, from + done, LINE);
        }
        memcpy(to + length - LINE, from + length - LINE, LINE);
    }
}

void copy_rows(Row target, Row source, int64_t count, int64_t length, bool streaming)
{
    bool gathers = count > 1 && source.offsets && (target.offsets || !streaming);
    if (gathers && length > SHORT_RUN && length <= LONGEST_PREFETCHED) {
        copy_long_listed(target, source, count, length);
    } else if (count == 1 || length > SHORT_RUN) {
        for (int64_t i = 0; i < count; i++)
            copy_run(row_at(target, i), row_at(source, i), length, streaming);
    } else if (target.offsets || source.offsets) {
        BY_LENGTH(length, listed_kernel, target, source, count, length, streaming);
    } else {
        Loop once = {1, 0, 0}, row = {count, target.step, source.step};
        copy_plane(target.base, source.base, once, row, length, false);
    }
}
