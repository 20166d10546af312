/* The engine under ThreadSanitizer, which cannot see across processes: here ranks are threads.
 *
 * Two ranks swap payloads with flagged puts, at their mailboxes, and with a program whose pieces
 * either may claim, while the background thread serves both. With an argument, a flag is raised
 * before its data, which the sanitizer must report. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "engine/mailboxes.h"
#include "engine/wait.h"

enum { WORDS = 1024, BYTES = 8 * WORDS, PIECES = 4, ROUNDS = 3000 };
#define PATIENCE_SECONDS 60

static const int64_t dense[] = {0, NODE_RUN, BYTES};
static const int64_t spread[] = {0, NODE_STRIDE, BYTES, WORDS, 16, NODE_RUN, 8};

static struct Rank {
    Doorbell bell;
    Counter arrived, consumed, ready, shared[CLAIMS_WORD + 1];
    int64_t source[WORDS], target[2 * WORDS];
} ranks[2];

static bool flag_overtakes_data;

static void require(bool condition, const char *what)
{
    if (!condition) {
        fprintf(stderr, "failed: %s\n", what);
        exit(1);
    }
}

static Transfer between(struct Rank *from, struct Rank *to)
{
    return (Transfer){{(char *)to->target, spread, 0}, {(char *)from->source, dense, 0}, BYTES, 0};
}

static void fill(struct Rank *self, int64_t round)
{
    for (int i = 0; i < WORDS; i++)
        self->source[i] = round + i;
}

static void check(struct Rank *self, int64_t round)
{
    for (int i = 0; i < WORDS; i++)
        require(self->target[2 * i] == round + i, "the payload");
}

static void await(Counter *counter, uint64_t value, Doorbell *bell)
{
    require(wait_for_counter(counter, value, bell, PATIENCE_SECONDS), "a wait for a counter");
}

/* Now and then long enough for the peer to sleep, or for the background thread to step in. */
static void dawdle(struct Rank *self, int round)
{
    if (round % 500 == 250 * (self - ranks))
        os_nap(0.03);
}

static void put_with_flags(struct Rank *self, struct Rank *peer)
{
    Transfer transfer = between(self, peer);
    for (int round = 1; round <= ROUNDS; round++) {
        fill(self, round);
        dawdle(self, round);
        if (flag_overtakes_data)
            counter_add(&peer->arrived, 1, &peer->bell);
        transfer_all(&transfer);
        if (!flag_overtakes_data)
            counter_add(&peer->arrived, 1, &peer->bell);
        await(&self->arrived, (uint64_t)round, &self->bell);
        check(self, round);
        counter_add(&peer->consumed, 1, &peer->bell);
        await(&self->consumed, (uint64_t)round, &self->bell);
    }
}

static void meet_at_mailboxes(struct Rank *self)
{
    static _Alignas(Mailbox) char boxes[4][sizeof(Mailbox) + BYTES];
    Mailboxes all = {self - ranks, 2, boxes[0], (char *)&ranks[0].bell,
                     sizeof *boxes, sizeof *ranks};
    for (int round = 1; round <= ROUNDS; round++) {
        fill(self, 2 * round + all.rank);
        dawdle(self, round);
        mailboxes_post(&all, (const char *)self->source, BYTES);
        require(mailboxes_wait(&all, PATIENCE_SECONDS), "a wait for a meeting");
        transfer_all(&(Transfer){{(char *)self->target, spread, 0},
                                 {mailbox_of(&all, !all.rank)->data, dense, 0}, BYTES, 0});
        check(self, 2 * round + !all.rank);
    }
}

static void run_programs(struct Rank *self, struct Rank *peer)
{
    const Step steps[] = {
        {.kind = STEP_COPY, .counter = &peer->ready, .bell = &peer->bell},
        {.kind = STEP_AWAIT, .counter = &self->ready, .reach = 1, .period = 1},
        {.kind = STEP_SHARE, .counter = peer->shared, .bell = &peer->bell,
         .reach = BYTES / PIECES, .period = PIECES, .rows = 1},
        {.transfer = between(self, peer)},
        {.kind = STEP_STEAL, .counter = self->shared, .bell = &peer->bell,
         .reach = BYTES / PIECES, .period = PIECES, .rows = 1},
        {.transfer = between(peer, self)},
        {.kind = STEP_AWAIT, .counter = peer->shared, .reach = PIECES, .period = PIECES},
        {.kind = STEP_AWAIT, .counter = self->shared, .reach = PIECES, .period = PIECES},
    };
    Lane lane = {.first = steps, .end = steps + sizeof steps / sizeof *steps};
    Program program = {&lane, 1, &self->bell, .busy = ATOMIC_FLAG_INIT};
    for (int round = 1; round <= ROUNDS; round++) {
        fill(self, -round);
        program_begin(&program);
        if (round % 2 == 0)
            serve_eagerly(&program, 0.01);
        dawdle(self, round);
        require(wait_for_program(&program, PATIENCE_SECONDS), "a wait for a program");
        check(self, -round);
    }
}

static void *be_rank(void *argument)
{
    struct Rank *self = argument, *peer = &ranks[self == ranks];
    put_with_flags(self, peer);
    meet_at_mailboxes(self);
    run_programs(self, peer);
    return NULL;
}

int main(int count, char **arguments)
{
    (void)arguments;
    flag_overtakes_data = count > 1;
    pthread_t other;
    require(!pthread_create(&other, NULL, be_rank, &ranks[1]), "starting a thread");
    be_rank(&ranks[0]);
    pthread_join(other, NULL);
    puts("all payloads were right");
}
