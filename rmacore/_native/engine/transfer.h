/* Copying, reducing or casting from any form to any other. */
#pragma once

#include "form.h"

/* In place of a reduction: a copy whose target stays in the cache, however large it is. */
#define CACHED_COPY (-1)
/* And one whose target bypasses it, however small, since it is one of many. */
#define STREAMED_COPY (-2)
/* In place of a reduction: this plus the address of a Cast. The transfer's length and starts then
 * count bytes of the narrower type. */
#define CASTING (INT64_C(1) << 62)

typedef struct {
    Place target, source;
    int64_t nbytes;
    int64_t reduction; /* as in reduce.h; 0 copies */
} Transfer;

/* Does `nbytes` of it from byte `from`. It keeps no state, so any thread or process may resume it. */
void transfer_part(const Transfer *transfer, int64_t from, int64_t nbytes);

static inline void transfer_all(const Transfer *transfer)
{
    transfer_part(transfer, 0, transfer->nbytes);
}
