#include "fetch.h"

static inline uint64_t element_of(const void *array, int width, int64_t index)
{
    return width == 4 ? ((const uint32_t *)array)[index] : ((const uint64_t *)array)[index];
}

void fetch_elements(Place target, int64_t nbytes, int width, FetchOp op, void *values,
                    const void *expected)
{
    if (!nbytes)
        return;
    Cursor cursor;
    cursor_seek(&cursor, target);
    for (int64_t index = 0, total = nbytes / width; index < total;) {
        int64_t count;
        cursor_fill(&cursor);
        Row row = cursor_pieces(&cursor, width, &count);
        count = min64(count, total - index);
        for (int64_t i = 0; i < count; i++, index++) {
            uint64_t wanted = op == FETCH_COMPARE_SWAP ? element_of(expected, width, index) : 0;
            uint64_t old =
                fetch_word(row_at(row, i), width, op, element_of(values, width, index), wanted);
            if (width == 4)
                ((uint32_t *)values)[index] = (uint32_t)old;
            else
                ((uint64_t *)values)[index] = old;
        }
        cursor_pass(&cursor, width, count);
    }
}
