#include "reading.h"

#include <stdlib.h>

#include "long_runs.h"
#include "os.h"

/* It stays in the second cache, and malloc keeps it without asking the system. */
#define DETOUR_BYTES (96 << 10)

static void list_addresses(OsRuns *runs, Place place, int64_t from, int64_t nbytes)
{
    place.start += from;
    runs->count = form_list_runs(place, nbytes, runs->addresses, runs->lengths, OS_MOST_RUNS);
    for (int64_t i = 0; i < runs->count; i++)
        runs->addresses[i] += (int64_t)(uintptr_t)place.base;
}

/* Whether so many of the bytes would crawl that a second copy of all of them is quicker. */
static bool needs_detour(const OsRuns *target, const OsRuns *source)
{
    int64_t total = 0, crawling = 0, to_used = 0, from_used = 0;
    for (int64_t to = 0, from = 0; to < target->count && from < source->count;) {
        int64_t length = min64(target->lengths[to] - to_used, source->lengths[from] - from_used);
        total += length;
        if (string_move_crawls((uintptr_t)(target->addresses[to] + to_used),
                               (uintptr_t)(source->addresses[from] + from_used)))
            crawling += length;
        if ((to_used += length) == target->lengths[to])
            to++, to_used = 0;
        if ((from_used += length) == source->lengths[from])
            from++, from_used = 0;
    }
    return crawling > total / 16;
}

/* Reads the first of `source` into a buffer that lies in its page as the source does. */
static int64_t read_by_detour(int64_t process, Place target, const OsRuns *source, char *buffer)
{
    buffer += ((uintptr_t)source->addresses[0] - (uintptr_t)buffer) % PAGE;
    OsRuns whole;
    whole.count = 1;
    whole.addresses[0] = (int64_t)(uintptr_t)buffer;
    whole.lengths[0] = DETOUR_BYTES;
    int64_t copied = os_read_process(process, &whole, source);
    if (copied > 0) {
        const int64_t run[] = {0, NODE_RUN, copied};
        transfer_all(&(Transfer){target, {buffer, run, 0}, copied, 0});
    }
    return copied;
}

bool transfer_part_from(int64_t process, const Transfer *transfer, int64_t from, int64_t nbytes)
{
    OsRuns target, source;
    char *buffer = NULL;
    for (int64_t copied; nbytes; from += copied, nbytes -= copied) {
        if (!buffer) {
            list_addresses(&target, transfer->target, from, nbytes);
            list_addresses(&source, transfer->source, from, nbytes);
            if (needs_detour(&target, &source))
                buffer = malloc(DETOUR_BYTES + PAGE);
        }
        if (buffer) {
            Place place = transfer->target;
            place.start += from;
            list_addresses(&source, transfer->source, from, min64(nbytes, DETOUR_BYTES));
            copied = read_by_detour(process, place, &source, buffer);
        } else {
            copied = os_read_process(process, &target, &source);
        }
        if (copied <= 0)
            break;
    }
    free(buffer);
    return !nbytes;
}
