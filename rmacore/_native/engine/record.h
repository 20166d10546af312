/* The record with which ranks begin a collective call, and the merging of records.
 *
 * Floats are folded in a fixed tree, so that the bits depend on the inputs and the team's size
 * alone: each run of FOLD_WIDTH ranks from left to right, and then those results in the same way.
 * The record of some ranks therefore lists their spans, and holds the values that cannot be folded
 * before other ranks' have come. Integers are folded in any order, into one value. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define FOLD_WIDTH 64

/* rmacore/toolkit/_agreement.py has the same layout and bits. */
enum {
    RECORD_FAILED = 1,       /* on some rank */
    RECORD_CALLS_DIFFER = 2,
    RECORD_LABELS_DIFFER = 4 /* the record then has no values */
};

typedef struct {
    uint64_t call, label; /* hashes of the call's name, and of what its values are */
    int32_t bits, reduction;
    int32_t nbytes; /* of one value */
    int32_t spans;  /* these follow the head, and the values follow them */
} RecordHead;

/* The ranks from `first` up to `end`. */
typedef struct {
    int32_t first, end;
} RankSpan;

/* Writes one rank's record, which takes RECORD_BYTES(head.nbytes) at most. Returns its length. */
#define RECORD_BYTES(nbytes) ((int64_t)(sizeof(RecordHead) + sizeof(RankSpan)) + (nbytes))
int64_t record_write(char *record, RecordHead head, int64_t rank, const void *value);

/* Records need no alignment. `size` is the team's. */
RecordHead record_head(const char *record);
const char *record_values(const char *record);
int64_t record_length(const char *record, int64_t size);

/* Merges the records of distinct ranks into `merged`, which has room for them all.
 * Returns its length, or -1 if there is no memory. */
int64_t records_merge(char *merged, const char *const *records, int64_t count, int64_t size);
