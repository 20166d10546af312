#include "doubling.h"

#include <stdlib.h>
#include <string.h>

#include "../record.h"

void doubling_begin(Doubling *doubling, Control *own, bool joins)
{
    doubling->held = own;
    doubling->joins = joins;
    doubling->next = 0;
    for (int64_t i = 0; i < doubling->step_count; i++)
        doubling->tickets[i] = 0;
}

static Ticket send_held(const Doubling *doubling, int64_t partner)
{
    Control *held = doubling->held;
    const int64_t run[] = {0, NODE_RUN, held->nbytes};
    return messenger_submit(doubling->messenger,
                            &(Operation){.kind = OPERATION_CONTROL, .rank = partner,
                                         .nbytes = held->nbytes, .here = {held->data, run, 0},
                                         .here_words = 3, .key = doubling->number,
                                         .detail = TOPIC_ROUND, .slot = NO_SLOT});
}

/* NULL if there is no memory. */
static Control *combined(const Doubling *doubling, const Control *one, const Control *other)
{
    Control *both = malloc(sizeof *both + (size_t)(one->nbytes + other->nbytes));
    if (!both)
        return NULL;
    if (doubling->joins) {
        memcpy(both->data, one->data, (size_t)one->nbytes);
        memcpy(both->data + one->nbytes, other->data, (size_t)other->nbytes);
        both->nbytes = one->nbytes + other->nbytes;
    } else {
        const char *records[] = {one->data, other->data};
        both->nbytes = records_merge(both->data, records, 2, doubling->messenger->size);
    }
    if (both->nbytes >= 0)
        return both;
    free(both);
    return NULL;
}

static bool hear(Doubling *doubling, int64_t partner)
{
    Control *heard = messenger_take_round(doubling->messenger, partner, doubling->number);
    if (!heard)
        return false;
    /* A leader that has handed its data to a neighbour gets the result back. */
    Control *next = doubling->steps[0].hears ? combined(doubling, doubling->held, heard) : heard;
    if (next != heard)
        free(heard);
    if (!next) {
        messenger_fail(doubling->messenger, "there was no memory for a round");
        return false;
    }
    free(doubling->held);
    doubling->held = next;
    return true;
}

bool doubling_advance(Doubling *doubling)
{
    for (; doubling->next < doubling->step_count; doubling->next++) {
        const DoublingStep *step = &doubling->steps[doubling->next];
        Ticket *ticket = &doubling->tickets[doubling->next];
        if (step->sends && !*ticket && !(*ticket = send_held(doubling, step->partner)))
            return false;
        if (step->hears && !hear(doubling, step->partner))
            return false;
    }
    for (int64_t i = 0; i < doubling->step_count; i++)
        if (!messenger_has_reached(doubling->messenger, doubling->steps[i].partner,
                                   doubling->tickets[i], STAGE_SENT))
            return false;
    return true;
}
