/* Two messengers under ThreadSanitizer, on a link in memory. Ranks are threads.
 *
 * Each rank has two threads that put, get and count at once, and one of them runs a program that
 * sends. Now and then they leave everything to the background thread. With "fail", the link
 * fails instead, and nothing that it could not do may pass for done. With "runs", long runs must
 * go from their source to their place with no buffer. */
#include <pthread.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/cluster/polling.h"
#include "engine/wait.h"

enum { WORDS = 4096, BYTES = 8 * WORDS, THREADS = 2, ROUNDS = 200, CHANNELS = 3 };
enum { WINDOW_KEY, RUNS_KEY, MESSAGE_BYTES = 4096 + 64, PIECE_BYTES = 8192 };
#define PATIENCE_SECONDS 60

static void require(bool condition, const char *what)
{
    if (!condition) {
        fprintf(stderr, "failed: %s\n", what);
        exit(1);
    }
}

/* The link. A send ends only once it has been received, and is read only then. */

typedef struct Request {
    struct Request *next;
    char *data;
    int64_t nbytes;
    bool has_ended;
} Request;

typedef struct {
    Link link;
    Request *sends[CHANNELS], *receives[CHANNELS]; /* of what comes to this end */
    _Alignas(16) char message[MESSAGE_BYTES];
} MemoryLink;

static MemoryLink links[2];
static bool receives_fail;

enum { RUN = 150000, RUNS_BYTES = 6 * RUN };
static char arrays[2][2 * RUNS_BYTES];
static int64_t bytes_between_arrays;

static bool is_in_arrays(const char *data)
{
    return (uintptr_t)data - (uintptr_t)arrays < sizeof arrays;
}

static LinkRequest append(Request **queue, char *data, int64_t nbytes)
{
    while (*queue)
        queue = &(*queue)->next;
    *queue = malloc(sizeof **queue);
    **queue = (Request){NULL, data, nbytes, false};
    return (uintptr_t)*queue;
}

static Request *end_first(Request **queue)
{
    Request *request = *queue;
    *queue = request->next;
    request->has_ended = true;
    return request;
}

static LinkRequest send(Link *link, int64_t rank, LinkChannel channel, const char *data,
                        int64_t nbytes)
{
    (void)link;
    return append(&links[rank].sends[channel], (char *)data, nbytes);
}

static LinkRequest receive_into(Link *link, int64_t rank, LinkChannel channel, char *data,
                                int64_t nbytes)
{
    (void)rank;
    if (!receives_fail)
        return append(&((MemoryLink *)link)->receives[channel], data, nbytes);
    link->failure = "it was told to fail";
    return 0;
}

static const char *receive(Link *link)
{
    MemoryLink *self = (MemoryLink *)link;
    for (int channel = 0; channel < CHANNELS; channel++)
        if (self->sends[channel] && self->receives[channel]) {
            Request *from = end_first(&self->sends[channel]);
            Request *to = end_first(&self->receives[channel]);
            require(from->nbytes == to->nbytes, "a receive as long as its send");
            memcpy(to->data, from->data, (size_t)from->nbytes);
            if (is_in_arrays(from->data) && is_in_arrays(to->data))
                bytes_between_arrays += from->nbytes;
        }
    if (!self->sends[CHANNEL_MESSAGES])
        return NULL;
    Request *message = end_first(&self->sends[CHANNEL_MESSAGES]);
    require(message->nbytes <= MESSAGE_BYTES, "a message that fits");
    return memcpy(self->message, message->data, (size_t)message->nbytes);
}

static bool has_ended(Link *link, LinkRequest bits)
{
    (void)link;
    Request *request = (Request *)(uintptr_t)bits;
    if (!request->has_ended)
        return false;
    free(request);
    return true;
}

/* The ranks */

enum { ARRIVED, CONSUMED, DONE, COUNTERS_OF_A_THREAD };

static struct Rank {
    Messenger messenger;
    Doorbell bell;
    Counter counters[THREADS * COUNTERS_OF_A_THREAD][COUNTER_BYTES / sizeof(Counter)];
    struct Window {
        int64_t parts[THREADS][2 * WORDS], total;
    } window;
} ranks[2];

typedef struct {
    int rank, number;
    uint64_t operations, rounds;
    int64_t source[WORDS], back[WORDS];
} Thread;

static const int64_t word[] = {0, NODE_RUN, 8};
static const int64_t dense[] = {0, NODE_RUN, BYTES};
static const int64_t spread[] = {0, NODE_STRIDE, BYTES, WORDS, 16, NODE_RUN, 8};
#define WORDS_OF(form) ((int64_t)(sizeof form / sizeof *form))

static int32_t slot_of(const Thread *self, int role)
{
    return self->number * COUNTERS_OF_A_THREAD + role;
}

static Counter *counter_of(const Thread *self, int role)
{
    return ranks[self->rank].counters[slot_of(self, role)];
}

static void await(const Thread *self, int role, uint64_t value)
{
    Doorbell *bell = &ranks[self->rank].bell;
    require(wait_for_counter(counter_of(self, role), value, bell, PATIENCE_SECONDS), "a wait");
}

static void submit(Thread *self, Operation operation)
{
    operation.rank = !self->rank;
    operation.done = counter_of(self, DONE);
    self->operations++;
    links_lock();
    require(messenger_submit(&ranks[self->rank].messenger, &operation), "a submission");
    links_unlock();
}

static void perform(Thread *self, Operation operation)
{
    submit(self, operation);
    await(self, DONE, self->operations);
}

/* Between this thread's own array and its part of the peer's window. */
static Operation transfer(const Thread *self, OperationKind kind, int64_t *array, bool is_spread)
{
    uintptr_t offset = (uintptr_t)self->number * sizeof *ranks->window.parts;
    return (Operation){
        .kind = kind,
        .nbytes = BYTES,
        .here = {(char *)array, dense, 0},
        .there = {(char *)offset, is_spread ? spread : dense, 0},
        .there_words = is_spread ? WORDS_OF(spread) : WORDS_OF(dense),
        .slot = kind == OPERATION_WRITE ? slot_of(self, ARRIVED) : NO_SLOT,
    };
}

static void add_one(Thread *self)
{
    int64_t value = 1;
    perform(self, (Operation){
        .kind = OPERATION_FETCH,
        .nbytes = sizeof value,
        .here = {(char *)&value, word, 0},
        .there = {(char *)offsetof(struct Window, total), word, 0},
        .there_words = WORDS_OF(word),
        .detail = FETCH_DETAIL(FETCH_ADD, 8),
        .slot = NO_SLOT,
    });
}

static void dawdle(const Thread *self)
{
    if (self->rounds % 50 == 25 * (uint64_t)self->rank)
        os_nap(0.03);
}

static void send_by_program(Thread *self, Operation put)
{
    const Step steps[] = {
        {.kind = STEP_SEND, .slot = put.slot, .target_words = put.there_words, .reach = !self->rank,
         .period = WINDOW_KEY, .transfer = {put.there, put.here, BYTES, 0}},
        {.kind = STEP_DRAIN, .reach = !self->rank},
    };
    struct Rank *rank = &ranks[self->rank];
    Lane lane = {.first = steps, .end = steps + sizeof steps / sizeof *steps};
    Program program = {&lane, 1, &rank->bell, &rank->messenger, .busy = ATOMIC_FLAG_INIT};
    program_begin(&program);
    serve_eagerly(&program, 0.01);
    dawdle(self);
    require(wait_for_program(&program, PATIENCE_SECONDS), "a wait for a program");
}

static void *be_thread(void *argument)
{
    Thread *self = argument;
    const int64_t *part = ranks[self->rank].window.parts[self->number];
    while (++self->rounds <= ROUNDS) {
        bool is_spread = self->rounds % 3 == 0;
        for (int i = 0; i < WORDS; i++)
            self->source[i] = (int64_t)self->rounds + i;
        Operation put = transfer(self, OPERATION_WRITE, self->source, is_spread);
        if (self->number) {
            send_by_program(self, put);
        } else {
            submit(self, put);
            dawdle(self);
        }
        await(self, ARRIVED, self->rounds);
        for (int i = 0; i < WORDS; i++)
            require(part[i << is_spread] == self->source[i], "what was put");
        perform(self, transfer(self, OPERATION_READ, self->back, is_spread));
        require(!memcmp(self->back, self->source, BYTES), "what was got");
        add_one(self);
        perform(self, (Operation){OPERATION_WRITE, .slot = slot_of(self, CONSUMED), .amount = 1});
        await(self, CONSUMED, self->rounds);
    }
    return NULL;
}

static void open_rank(int number)
{
    struct Rank *rank = &ranks[number];
    Messenger *messenger = &rank->messenger;
    links[number].link = (Link){RMACORE_LINK_VERSION, MESSAGE_BYTES, NULL, -1,
                                send, receive, receive_into, has_ended};
    require(messenger_open(messenger, &links[number].link, number, 2, PIECE_BYTES), "opening");
    require(messenger_attach(messenger, WINDOW_KEY, (char *)&rank->window), "attaching");
    messenger->counters = (char *)rank->counters;
    messenger->bell = &rank->bell;
    list_messenger(messenger, true);
}

static bool for_both_ranks(bool (*test)(Messenger *))
{
    links_lock();
    bool is_true = test(&ranks[0].messenger);
    is_true &= test(&ranks[1].messenger);
    links_unlock();
    return is_true;
}

static bool settle(Messenger *messenger) { return messenger_settle(messenger, ANY_RANK); }
static bool have_settled(void *unused) { (void)unused; return for_both_ranks(settle); }
static bool have_closed(void *unused) { (void)unused; return for_both_ranks(messenger_close); }
static bool stop(Messenger *messenger)
{
    return unlist_messenger(messenger) && !messenger_stop(messenger);
}

static void work_side_by_side(void)
{
    static Thread threads[2 * THREADS];
    pthread_t handles[2 * THREADS];
    serve_in_background();
    for (int i = 0; i < 2 * THREADS; i++) {
        threads[i] = (Thread){i / THREADS, i % THREADS};
        require(!pthread_create(&handles[i], NULL, be_thread, &threads[i]), "starting a thread");
    }
    for (int i = 0; i < 2 * THREADS; i++)
        pthread_join(handles[i], NULL);
    require(wait_until(have_settled, NULL, &ranks->bell, PATIENCE_SECONDS), "settling");
    require(wait_until(have_closed, NULL, &ranks->bell, PATIENCE_SECONDS), "closing");
    require(for_both_ranks(stop), "a link that has no request left");
    for (int rank = 0; rank < 2; rank++)
        require(ranks[rank].window.total == THREADS * ROUNDS, "the count");
}

static void put_over_a_failing_link(void)
{
    static Thread origin = {.rank = 0}, target = {.rank = 1};
    receives_fail = true;
    submit(&origin, transfer(&origin, OPERATION_WRITE, origin.source, false));
    while (!ranks[1].messenger.failure)
        poll_messengers();
    require(!*counter_of(&target, ARRIVED), "no flag for data that never came");
}

static void move_long_runs(void)
{
    static Thread origin = {.rank = 0};
    const int64_t halves[] = {0, NODE_STRIDE, RUNS_BYTES, 2, 5 * RUN, NODE_RUN, 3 * RUN};
    const int64_t thirds[] = {0, NODE_STRIDE, RUNS_BYTES, 3, 3 * RUN, NODE_RUN, 2 * RUN};
    require(messenger_attach(&ranks[1].messenger, RUNS_KEY, arrays[1]), "attaching");
    perform(&origin, (Operation){
        .kind = OPERATION_WRITE,
        .nbytes = RUNS_BYTES,
        .here = {arrays[0], halves, 0},
        .key = RUNS_KEY,
        .there = {NULL, thirds, 0},
        .there_words = WORDS_OF(thirds),
        .slot = NO_SLOT,
    });
    require(bytes_between_arrays == RUNS_BYTES, "a put with no buffer");
}

int main(int count, char **arguments)
{
    open_rank(0);
    open_rank(1);
    if (count == 1)
        work_side_by_side();
    else if (!strcmp(arguments[1], "fail"))
        put_over_a_failing_link();
    else
        move_long_runs();
    puts("all payloads were right");
}
