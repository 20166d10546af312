/* A round among the leaders of nodes, by recursive doubling. Nothing here waits. */
#pragma once

#include "messenger.h"

#define MOST_DOUBLING_STEPS 34

typedef struct {
    int64_t partner, sends, hears;
} DoublingStep;

typedef struct {
    Messenger *messenger;
    int64_t step_count;
    DoublingStep steps[MOST_DOUBLING_STEPS];

    /* The current round */
    int32_t number;
    bool joins; /* the leaders' data is laid end to end, in some order, and not merged as records */
    int64_t next;
    Ticket tickets[MOST_DOUBLING_STEPS];
    Control *held; /* what has been combined so far. Whoever ends the round frees it */
} Doubling;

/* Takes `own` over. Every rank counts its team's rounds, a leader or not. */
void doubling_begin(Doubling *doubling, Control *own, bool joins);
/* With the lock. True once `held` is the result, and this rank's messages have left. */
bool doubling_advance(Doubling *doubling);
