#include "nest.h"

#include "transpose.h"

/* Deeper nests are rare, and the general walk copies them. */
#define NEST_MAX_DEPTH 10

/* Loops are listed innermost first, around a run of `length` bytes. */
typedef struct {
    int depth;
    int64_t length;
    Loop loops[NEST_MAX_DEPTH];
    const Cast *cast; /* if any. A byte of `length` is then this many on each side: */
    int64_t target_scale, source_scale;
} Nest;

/* One side's loops, outermost first. The run is the last of them, a loop over single bytes. */
typedef struct {
    int depth;
    struct Axis {
        int64_t count, step;
    } axes[NEST_MAX_DEPTH];
} Side;

INLINE bool read_side(Side *side, const int64_t *code, int64_t scale)
{
    const int64_t *node = form_root(code);
    for (side->depth = 0; side->depth < NEST_MAX_DEPTH; node += NODE_DATA + 1) {
        if (node[NODE_KIND] == NODE_RUN) {
            side->axes[side->depth++] = (struct Axis){node[NODE_BYTES] / scale, scale};
            return true;
        }
        if (node[NODE_KIND] != NODE_STRIDE)
            break;
        side->axes[side->depth++] = (struct Axis){node[NODE_COUNT], node[NODE_DATA]};
    }
    return false;
}

/* Takes `count` repeats off the inside of a side. */
static void consume(Side *side, int64_t count)
{
    struct Axis *axis = &side->axes[side->depth - 1];
    if (axis->count == count) {
        side->depth--;
    } else {
        axis->count /= count;
        axis->step *= count;
    }
}

/* Splits the loops of two sides of equal size until they match. */
static bool match_sides(Nest *nest, Side *target, Side *source)
{
    for (nest->depth = -1; target->depth && source->depth; nest->depth++) {
        struct Axis to = target->axes[target->depth - 1], from = source->axes[source->depth - 1];
        int64_t count = min64(to.count, from.count);
        bool divides = to.count == from.count || (to.count + from.count - count) % count == 0;
        if (!divides || nest->depth == NEST_MAX_DEPTH)
            return false;
        if (nest->depth < 0)
            nest->length = count;
        else
            nest->loops[nest->depth] = (Loop){count, to.step, from.step};
        consume(target, count);
        consume(source, count);
    }
    return true;
}

/* Orders the loops as the target lies in memory, and merges those that continue each other. */
static void tidy(Nest *nest)
{
    Loop *loops = nest->loops;
    for (int i = 1; i < nest->depth; i++) {
        for (int j = i; j && abs64(loops[j].target_step) < abs64(loops[j - 1].target_step); j--) {
            Loop moved = loops[j];
            loops[j] = loops[j - 1];
            loops[j - 1] = moved;
        }
    }
    int kept = 0;
    for (int i = 0; i < nest->depth; i++) {
        Loop loop = loops[i], *last = kept ? &loops[kept - 1] : NULL;
        if (loop.count == 1)
            continue;
        if (!last && loop.target_step == nest->length * nest->target_scale &&
            loop.source_step == nest->length * nest->source_scale)
            nest->length *= loop.count;
        else if (last && loop.target_step == last->count * last->target_step &&
                 loop.source_step == last->count * last->source_step)
            last->count *= loop.count;
        else
            loops[kept++] = loop;
    }
    for (nest->depth = kept; nest->depth < 2; nest->depth++)
        loops[nest->depth] = (Loop){1, 0, 0};
}

/* Two faces that are packed one after the other lie side by side in the source. */
static void pair_ends(Nest *nest)
{
    Loop *loops = nest->loops, last = loops[nest->depth - 1];
    if (nest->length >= LINE || last.count != 2 ||
        abs64(last.source_step) >= abs64(loops[0].source_step))
        return;
    for (int i = nest->depth - 1; i; i--)
        loops[i] = loops[i - 1];
    loops[0] = last;
}

/* If the innermost loop would use a little of each line of the source, and another loop runs
 * along those lines, brings that one next to it. */
static bool arrange_transpose(Nest *nest)
{
    Loop *loops = nest->loops;
    int64_t length = nest->length * nest->target_scale;
    if (length > TRANSPOSE_MAX_LENGTH || loops[0].target_step != length ||
        abs64(loops[0].source_step) < LINE || loops[0].count * length < LINE)
        return false;
    for (int i = 1; i < nest->depth; i++) {
        if (loops[i].count >= 4 && loops[i].source_step && abs64(loops[i].source_step) < LINE) {
            Loop along = loops[i];
            loops[i] = loops[1];
            loops[1] = along;
            return true;
        }
    }
    return false;
}

static void copy_planes(const Nest *nest, int level, char *target, const char *source,
                        bool transposed, bool streaming)
{
    const Loop *loops = nest->loops;
    if (level == 1 && nest->cast) {
        cast_plane(target, source, loops[1], loops[0], nest->length, transposed, nest->cast);
        return;
    }
    if (level == 1) {
        (transposed ? transpose_plane : copy_plane)(target, source, loops[1], loops[0],
                                                    nest->length, streaming);
        return;
    }
    for (int64_t i = 0; i < loops[level].count; i++)
        copy_planes(nest, level - 1, target + i * loops[level].target_step,
                    source + i * loops[level].source_step, transposed, streaming);
}

/* Copies `count` whole turns of loop `level`. Their order is free, as no target byte repeats. */
static void copy_box(const Nest *nest, int level, int64_t count, char *target, const char *source,
                     bool streaming)
{
    Nest box;
    box.depth = level + 1;
    box.length = nest->length;
    box.cast = nest->cast;
    box.target_scale = nest->target_scale;
    box.source_scale = nest->source_scale;
    for (int i = 0; i <= level; i++)
        box.loops[i] = nest->loops[i];
    box.loops[level].count = count;
    tidy(&box);
    bool transposed = arrange_transpose(&box);
    if (!transposed)
        pair_ends(&box);
    copy_planes(&box, box.depth - 1, target, source, transposed, streaming);
}

/* Any range of the sequence is a part of a turn, whole turns, and a part of a turn. */
static void copy_range(const Nest *nest, int level, char *target, const char *source,
                       int64_t start, int64_t nbytes, bool streaming)
{
    if (level < 0 && nest->cast) {
        cast_elements(target + start * nest->target_scale, source + start * nest->source_scale,
                      nbytes / cast_unit(nest->cast), nest->cast);
        return;
    }
    if (level < 0) {
        copy_run(target + start, source + start, nbytes, streaming);
        return;
    }
    Loop loop = nest->loops[level];
    int64_t turn = nest->length;
    for (int i = 0; i < level; i++)
        turn *= nest->loops[i].count;

    while (nbytes) {
        int64_t index = start / turn, within = start % turn, taken;
        char *to = target + index * loop.target_step;
        const char *from = source + index * loop.source_step;
        if (within || nbytes < turn) {
            taken = min64(nbytes, turn - within);
            copy_range(nest, level - 1, to, from, within, taken, streaming);
        } else {
            taken = nbytes - nbytes % turn;
            copy_box(nest, level, nbytes / turn, to, from, streaming);
        }
        start += taken;
        nbytes -= taken;
    }
}

/* A single run can take any shape, so it is lined up with the other side. */
static void line_up(Side *side, Place *place, int64_t start, int64_t nbytes)
{
    side->axes[0].count = nbytes;
    place->base += (place->start - start) * side->axes[0].step;
    place->start = start;
}

INLINE bool copy_or_cast(Place target, Place source, int64_t nbytes, bool streaming,
                         const Cast *cast)
{
    Side to, from;
    Nest nest;
    int64_t to_scale = cast ? target_scale(cast) : 1, from_scale = cast ? source_scale(cast) : 1;
    if (!read_side(&to, target.code, to_scale) || !read_side(&from, source.code, from_scale))
        return false;
    int64_t to_bytes = form_bytes(target.code) / to_scale;
    int64_t from_bytes = form_bytes(source.code) / from_scale;
    if (to.depth == 1)
        line_up(&to, &target, source.start, from_bytes);
    else if (from.depth == 1)
        line_up(&from, &source, target.start, to_bytes);
    else if (target.start != source.start || to_bytes != from_bytes)
        return false;
    if (!match_sides(&nest, &to, &from))
        return false;
    nest.cast = cast;
    nest.target_scale = to_scale;
    nest.source_scale = from_scale;
    copy_range(&nest, nest.depth - 1, target.base + target.code[0], source.base + source.code[0],
               target.start, nbytes, streaming);
    return true;
}

bool nest_copy(Place target, Place source, int64_t nbytes, bool streaming)
{
    return copy_or_cast(target, source, nbytes, streaming, NULL);
}

bool nest_cast(Place target, Place source, int64_t nbytes, const Cast *cast)
{
    return copy_or_cast(target, source, nbytes, false, cast);
}
