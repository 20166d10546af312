/* Copying out of another process's own memory. */
#pragma once

#include "transfer.h"

/* As transfer_part, if the source is in `process`. False if that cannot be read. */
bool transfer_part_from(int64_t process, const Transfer *transfer, int64_t from, int64_t nbytes);
