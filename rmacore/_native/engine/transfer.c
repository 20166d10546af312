#include "transfer.h"

#include "cast.h"
#include "kernels.h"
#include "nest.h"
#include "reduce.h"

/* A target this large would push everything else out of the cache before it is read. */
#define STREAMING_BYTES (6 << 20)

/* Walks both forms at once, handing the kernels the longest rows of equal pieces. */
static void walk(Place target, Place source, int64_t nbytes, int reduction, bool streaming)
{
    Cursor to, from;
    cursor_seek(&to, target);
    cursor_seek(&from, source);
    while (nbytes) {
        cursor_fill(&to);
        cursor_fill(&from);
        int64_t length = min64(min64(cursor_run_left(&to), cursor_run_left(&from)), nbytes);
        int64_t to_count, from_count;
        Row to_row = cursor_pieces(&to, length, &to_count);
        Row from_row = cursor_pieces(&from, length, &from_count);
        int64_t count = min64(to_count, from_count);
        if (count * length > nbytes)
            count = nbytes / length;

        if (reduction)
            reduce_rows(to_row, from_row, count, length, reduction);
        else
            copy_rows(to_row, from_row, count, length, streaming);
        cursor_pass(&to, length, count);
        cursor_pass(&from, length, count);
        nbytes -= count * length;
    }
}

static char *run_address(Place place) { return place.base + place.code[0] + place.start; }

/* Forms that share no nest of loops meet in two small buffers. */
static void cast_by_blocks(Place target, Place source, int64_t nbytes, const Cast *cast)
{
    enum { BLOCK = 1024 };
    char given[BLOCK * sizeof(double)], made[sizeof given];
    const int64_t run[] = {0, NODE_RUN, sizeof given};
    target.start *= target_scale(cast);
    source.start *= source_scale(cast);
    for (int64_t left = nbytes / cast_unit(cast); left > 0; left -= BLOCK) {
        int64_t count = min64(left, BLOCK);
        walk((Place){given, run, 0}, source, count * cast->source_size, 0, false);
        cast_elements(made, given, count, cast);
        walk(target, (Place){made, run, 0}, count * cast->target_size, 0, false);
        source.start += count * cast->source_size;
        target.start += count * cast->target_size;
    }
}

void transfer_part(const Transfer *transfer, int64_t from, int64_t nbytes)
{
    if (!nbytes)
        return;
    Place target = transfer->target, source = transfer->source;
    target.start += from;
    source.start += from;
    if (transfer->reduction >= CASTING) {
        const Cast *cast = (const Cast *)(uintptr_t)(transfer->reduction - CASTING);
        if (!nest_cast(target, source, nbytes, cast))
            cast_by_blocks(target, source, nbytes, cast);
        return;
    }
    if (transfer->reduction > 0) {
        int reduction = (int)transfer->reduction;
        if (is_run(target.code) && is_run(source.code))
            reduce_rows((Row){run_address(target), 0, NULL}, (Row){run_address(source), 0, NULL}, 1,
                        nbytes, reduction);
        else
            walk(target, source, nbytes, reduction, false);
        return;
    }

    bool streaming = transfer->reduction ? transfer->reduction == STREAMED_COPY
                                         : form_bytes(target.code) >= STREAMING_BYTES;
    if (is_run(target.code) && is_run(source.code))
        copy_run(run_address(target), run_address(source), nbytes, streaming);
    else if (!nest_copy(target, source, nbytes, streaming))
        walk(target, source, nbytes, 0, streaming);
    if (streaming)
        finish_streaming();
}
