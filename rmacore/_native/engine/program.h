/* A schedule: lanes of steps, each lane in order and none waiting for another. */
#pragma once

#include "cluster/messenger.h"
#include "counter.h"
#include "transfer.h"

/* rmacore/toolkit/_node/program.py has the same kinds, and writes Steps as rows of 64-bit words. */
enum {
    STEP_AWAIT, /* until counter >= reach + period * run */
    STEP_COPY,  /* the transfer, which may be empty, then adds 1 to the counter if there is one */
    /* The next `rows` transfers, cut into `period` pieces of `reach` bytes, which either of two
     * ranks may claim. The counter counts the pieces done. */
    STEP_SHARE,
    STEP_STEAL, /* the same, left to the other rank until this one has nothing else to do */
    STEP_READ,   /* the transfer, from the process `reach`; if that fails, it never ends */
    STEP_REPEAT, /* goes back `period` steps, until they have been taken `reach` times */
    STEP_ALTERNATE, /* a copy whose ends lie their advances further on in every second run */
    /* A copy, and an alternating one, into the segment `period` of the rank `reach`, by the
     * messenger. The target's base is an offset. It is done once its source may be reused. */
    STEP_SEND,
    STEP_SEND_ALTERNATE,
    STEP_DRAIN, /* until what was sent to the rank `reach` needs nothing more of this one */
};

typedef struct {
    int64_t kind;
    union {
        struct {
            Counter *counter;
            Doorbell *bell; /* rung after adding to the counter */
        };
        struct {
            int64_t slot, target_words; /* of a send: its counter, and the length of its form */
        };
    };
    int64_t reach, period, rows;
    Transfer transfer;
    int64_t source_advance, target_advance; /* for each repeat; a reach grows by the first */
} Step;

/* A shared counter's line also counts the claimed pieces, this many words further on. */
#define CLAIMS_WORD 2

typedef struct {
    const Step *first, *end, *next;
    int64_t copied;  /* of the next step */
    int64_t repeats; /* completed so far */
    Ticket ticket;   /* of the next step, once the messenger has it */
} Lane;

typedef struct Program {
    Lane *lanes;
    int64_t lane_count;
    Doorbell *bell; /* of this rank */
    Messenger *messenger; /* NULL unless it sends */
    int64_t piece_bytes;  /* its receivers share the messenger's buffers */
    bool sends_on_request; /* a lane waits for a peer before it sends */
    uint64_t runs;  /* started so far */
    _Atomic int64_t lanes_left, moved;
    const Step *_Atomic failed; /* a read that did */
    atomic_flag busy;
    atomic_bool listed;
    struct Program *next_listed;
} Program;

static inline bool program_done(Program *program) { return !atomic_load(&program->lanes_left); }

/* Begins the next run. The last one must be done. */
void program_begin(Program *program);

/* Gives each lane one turn of bounded length. False if nothing could be done, or another thread
 * is at it. */
bool program_advance(Program *program, bool steal);

/* How often any program of this process has advanced. */
extern _Atomic uint64_t program_advances;

/* Whether a lane is at a wait whose counter is short. The program must be locked. */
bool lane_is_blocked(const Program *program, const Lane *lane);

/* Keeps other threads out, to look at the lanes. */
void program_lock(Program *program);
void program_unlock(Program *program);
