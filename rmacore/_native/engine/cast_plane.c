/* Casts of strided elements, which pass through a tile that stays in the first cache. */
#include "cast.h"

#include "cast_avx2.h"
#include "transpose.h"

/* Shorter runs are gathered, so that the cast has whole vectors to work on. */
#define LONG_RUN 16
#define GATHERED 1024
/* A transposing tile has this many bytes in each row of the source, once cast, and of the target. */
#define TILE_SOURCE_BYTES 512
#define TILE_TARGET_BYTES 64

static const Loop once = {1, 0, 0};

static void prefetch_run(const char *start, int64_t nbytes)
{
    for (int64_t line = 0; line < nbytes; line += LINE)
        __builtin_prefetch(start + line);
}

/* The source is dense along `outer`, and the target along `inner`. */
static void cast_transposed(char *target, const char *source, Loop outer, Loop inner, const Cast *cast)
{
#ifdef __x86_64__
    if (cast->method == CAST_SINGLE_TO_BFLOAT && !cast->first && __builtin_cpu_supports("avx2") &&
        min64(outer.count, inner.count) >= LEAST_TRANSPOSED &&
        transposed_bfloats_by_avx2(target, source, outer, inner))
        return;
#endif
    /* Padded, so that a column of it does not fall into one cache set. */
    enum { PITCH = TILE_SOURCE_BYTES + LINE, ROWS_AHEAD = 4 };
    _Alignas(LINE) char tile[TILE_TARGET_BYTES * PITCH];
    const int64_t size = cast->target_size, rows = TILE_TARGET_BYTES / size;
    for (int64_t j = 0; j < inner.count; j += rows) {
        int64_t height = min64(rows, inner.count - j);
        for (int64_t i = 0; i < outer.count; i += TILE_SOURCE_BYTES / size) {
            int64_t width = min64(TILE_SOURCE_BYTES / size, outer.count - i);
            const char *from = source + i * outer.source_step + j * inner.source_step;
            for (int64_t row = 0; row < height; row++, from += inner.source_step) {
                prefetch_run(from + ROWS_AHEAD * inner.source_step, width * cast->source_size);
                cast_elements(tile + row * PITCH, from, width, cast);
            }
            transpose_plane(target + i * outer.target_step + j * size, tile,
                            (Loop){width, outer.target_step, size}, (Loop){height, size, PITCH},
                            size, false);
        }
    }
}

/* `count` elements at each turn of `runs`. */
static void cast_runs(char *target, const char *source, Loop runs, int64_t count, const Cast *cast)
{
    const int64_t from_length = count * cast->source_size, to_length = count * cast->target_size;
    if (count >= LONG_RUN) {
        for (; runs.count--; target += runs.target_step, source += runs.source_step) {
            prefetch_run(source + 2 * runs.source_step, min64(from_length, 1024));
            cast_elements(target, source, count, cast);
        }
        return;
    }
    char given[GATHERED * sizeof(double)], made[sizeof given];
    for (int64_t done = 0, taken; done < runs.count; done += taken) {
        taken = min64(runs.count - done, GATHERED / count);
        copy_plane(given, source + done * runs.source_step, once,
                   (Loop){taken, from_length, runs.source_step}, from_length, false);
        cast_elements(made, given, taken * count, cast);
        copy_plane(target + done * runs.target_step, made, once,
                   (Loop){taken, runs.target_step, to_length}, to_length, false);
    }
}

void cast_plane(char *target, const char *source, Loop outer, Loop inner, int64_t length,
                bool transposed, const Cast *cast)
{
    int64_t count = length / cast_unit(cast);
    if (transposed && count == 1 && outer.source_step == cast->source_size) {
        cast_transposed(target, source, outer, inner, cast);
        return;
    }
    for (; outer.count--; target += outer.target_step, source += outer.source_step)
        cast_runs(target, source, inner, count, cast);
}
