/* Every message is eager, since those alone keep their order and give a peer no key to memory. */
#define _GNU_SOURCE
#include "_link.h"

#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* With its headers, a piece fits one of the TCP segments that _library.py asks for. UCX would put
 * a longer one together in a buffer of its own. It is as long as a collective's chunk. */
#define PIECE_BYTES (512 << 10)
/* Each process hears from every other this often. UCX's own checks miss a cut link for minutes. */
#define BEAT_SECONDS 0.5
/* How long a closing network waits for its last messages to leave. */
#define PARTING_SECONDS 1.0

enum { KIND_BEAT = RMACORE_LINK_REPLIES + 1, KIND_GOODBYE };

typedef struct {
    unsigned char token[TOKEN_BYTES];
    uint64_t team;
    int32_t process, member; /* the sender's rank in the network, and in the team */
    uint32_t number;
    int32_t kind; /* a channel, or one of the above */
    int64_t lost; /* in a goodbye, the member whose loss caused it, or -1 */
} Envelope;

/* Bytes that have arrived, or room for bytes that will. */
typedef struct Parcel {
    struct Parcel *next;
    char *at;
    int64_t left; /* bytes; or in a send, the pieces that UCX still has */
    Process *target;
    bool is_given_up;
    _Alignas(16) char data[]; /* in a send, its envelopes */
} Parcel;

typedef struct {
    Parcel *first, *last;
} Queue;

typedef struct {
    Process *process;
    bool has_left;
    Queue arrived[2], awaited[2]; /* payloads and replies */
} Member;

struct UcxLink {
    rmacore_link table;
    Network *network;
    UcxLink *next;
    uint64_t team;
    int rank, size, failures_seen;
    int64_t reported_lost; /* by a member that has left, or -1 */
    Queue messages;
    Parcel *lent;
    Member members[];
};

Library ucx;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void push(Queue *queue, Parcel *parcel)
{
    *(queue->first ? &queue->last->next : &queue->first) = parcel;
    queue->last = parcel;
}

static Parcel *pop(Queue *queue)
{
    Parcel *parcel = queue->first;
    if (parcel)
        queue->first = parcel->next;
    return parcel;
}

static void clear(Queue *queue)
{
    while (queue->first)
        free(pop(queue));
}

static void fail(Process *process, const char *what, const char *detail)
{
    if (process->failed)
        return;
    process->failed = ++process->network->failures;
    snprintf(process->why, sizeof process->why, "%s: %s", what, detail);
}

static void on_failure(void *process, void *endpoint, Status status)
{
    fail(process, "died or cannot be reached", ucx.ucs_status_string(status));
}

/* Without memory for it, all further traffic with that process would have a gap. */
static Parcel *new_parcel(Process *process, int64_t room)
{
    Parcel *parcel = malloc(sizeof *parcel + (size_t)room);
    if (parcel)
        *parcel = (Parcel){.at = parcel->data, .left = room};
    else
        fail(process, "is cut off", "this rank had no memory for a message");
    return parcel;
}

/* Sending */

static void on_sent(void *request, Status status, void *argument)
{
    Parcel *send = argument;
    ucx.ucp_request_free(request);
    send->target->network->unfinished--;
    if (status)
        on_failure(send->target, NULL, status);
    if (!--send->left && send->is_given_up)
        free(send);
}

/* NULL if it has ended. */
static Parcel *post(Process *target, Envelope envelope, const char *data, int64_t nbytes)
{
    Network *network = target->network;
    int64_t pieces = nbytes ? (nbytes + PIECE_BYTES - 1) / PIECE_BYTES : 1;
    Parcel *send = new_parcel(target, pieces * (int64_t)sizeof envelope);
    if (!send)
        return NULL;
    send->left = 0, send->target = target, target->is_told = true;
    memcpy(envelope.token, network->token, TOKEN_BYTES);
    envelope.process = network->rank;
    RequestParams params = {REQUEST_HAS_CALLBACK | REQUEST_HAS_FLAGS, SEND_EAGERLY, .cb = on_sent,
                            .user_data = send};
    for (int64_t piece = 0; piece < pieces && !target->failed; piece++) {
        int64_t start = piece * PIECE_BYTES;
        int64_t length = piece + 1 < pieces ? PIECE_BYTES : nbytes - start;
        envelope.number = target->sent++;
        void *header = memcpy((Envelope *)send->data + piece, &envelope, sizeof envelope);
        void *request = ucx.ucp_am_send_nbx(target->endpoint, 0, header, sizeof envelope,
                                            data + start, (size_t)length, &params);
        if (IS_ERROR(request))
            on_failure(target, NULL, (Status)(intptr_t)request);
        else if (request)
            send->left++, network->unfinished++;
    }
    return send->left ? send : (free(send), NULL);
}

static void tell(Process *target, Envelope envelope)
{
    Parcel *send = post(target, envelope, "", 0);
    if (send)
        send->is_given_up = true;
}

/* Silence is counted in beats, so that a job which is stopped as a whole can go on. */
static void beat(Network *network)
{
    /* A turn may serve only a few sockets. */
    for (int turn = 0; turn < network->size; turn++)
        if (!ucx.ucp_worker_progress(network->worker))
            break;
    for (Process *each = network->processes; each < network->processes + network->size; each++) {
        if (!each->endpoint || each->failed)
            continue;
        if ((double)each->silent_beats++ * BEAT_SECONDS >= network->patience)
            fail(each, "cannot be reached, or is stopped", "nothing came from it within peer_timeout");
        else if (!each->is_told)
            tell(each, (Envelope){.kind = KIND_BEAT});
        each->is_told = false;
    }
}

/* The toolkit's threads cannot do this: they wait for its lock, whose holder may wait for the GIL. */
static void *keep_beating(void *argument)
{
    Network *network = argument;
    pthread_mutex_lock(&network->lock);
    while (network->links) {
        double due = now() + BEAT_SECONDS;
        struct timespec until = {(time_t)due, (long)((due - (double)(time_t)due) * 1e9)};
        if (pthread_cond_timedwait(&network->has_no_links, &network->lock, &until))
            beat(network);
    }
    pthread_mutex_unlock(&network->lock);
    return NULL;
}

static bool start_beating(Network *network)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* Signals are for the program's threads. */
    int error = pthread_create(&network->heart, NULL, keep_beating, network);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return !error;
}

/* Receiving */

static void take_data(Member *member, Queue *awaited, Queue *arrived, const char *data, int64_t nbytes)
{
    /* No piece spans two sends, and each send has a receive of its length. */
    Parcel *parcel = awaited ? awaited->first : NULL;
    if (parcel && nbytes > parcel->left) {
        fail(member->process, "is cut off", "it sent more data than it had announced");
    } else if (parcel) {
        parcel->at = mempcpy(parcel->at, data, (size_t)nbytes);
        if (!(parcel->left -= nbytes))
            pop(awaited);
    } else if ((parcel = new_parcel(member->process, nbytes))) {
        memcpy(parcel->data, data, (size_t)nbytes);
        push(arrived, parcel);
    }
}

static bool has_token(const Network *network, const Envelope *envelope)
{
    unsigned char difference = 0;
    for (int i = 0; i < TOKEN_BYTES; i++)
        difference |= envelope->token[i] ^ network->token[i];
    return !difference;
}

static Status on_arrival(void *argument, const void *header, size_t header_bytes, void *data,
                         size_t nbytes, const Arrival *arrival)
{
    Network *network = argument;
    Envelope envelope;
    if (header_bytes != sizeof envelope || arrival->recv_attr & ARRIVAL_IS_RENDEZVOUS ||
        !has_token(network, memcpy(&envelope, header, sizeof envelope)))
        return 0;
    Process *process = &network->processes[envelope.process];
    process->silent_beats = 0;
    if (envelope.number != process->received)
        return fail(process, "is cut off", "UCX lost or reordered one of its messages"), 0;
    process->received++;
    UcxLink *link = network->links;
    while (link && link->team != envelope.team)
        link = link->next;
    if (!link || envelope.kind == KIND_BEAT) /* The team may have been closed here. */
        return 0;
    Member *member = &link->members[envelope.member];
    if (envelope.kind == KIND_GOODBYE) {
        /* This rank may be the one that it has lost. */
        int64_t lost = envelope.lost == link->rank ? envelope.member : envelope.lost;
        member->has_left = true;
        link->reported_lost = link->reported_lost < 0 ? lost : link->reported_lost;
    } else if (envelope.kind == RMACORE_LINK_MESSAGES) {
        take_data(member, NULL, &link->messages, data, (int64_t)nbytes);
    } else {
        int lane = envelope.kind - RMACORE_LINK_PAYLOADS;
        take_data(member, &member->awaited[lane], &member->arrived[lane], data, (int64_t)nbytes);
    }
    return 0;
}

/* Names the first member that failed without a goodbye, or else the one that a goodbye named. */
static void report_loss(UcxLink *link)
{
    const Process *first = NULL;
    for (int rank = 0; rank < link->size; rank++) {
        const Process *each = link->members[rank].process;
        if (each->failed && !link->members[rank].has_left && (!first || each->failed < first->failed))
            first = each, link->table.lost = rank, link->table.failure = each->why;
    }
    if (!first && link->reported_lost >= 0)
        link->table.lost = link->reported_lost, link->table.failure = "died or cannot be reached";
}

/* The table */

static Network *lock(rmacore_link *link)
{
    Network *network = ((UcxLink *)link)->network;
    pthread_mutex_lock(&network->lock);
    return network;
}

static rmacore_link_request send_to(rmacore_link *table, int64_t rank, rmacore_link_channel channel,
                                    const char *data, int64_t nbytes)
{
    UcxLink *link = (UcxLink *)table;
    Network *network = lock(table);
    Envelope envelope = {.team = link->team, .member = link->rank, .kind = channel};
    Parcel *send = post(link->members[rank].process, envelope, data, nbytes);
    pthread_mutex_unlock(&network->lock);
    return (uintptr_t)send;
}

static const char *receive(rmacore_link *table)
{
    UcxLink *link = (UcxLink *)table;
    Network *network = lock(table);
    free(link->lent);
    if (!link->messages.first) {
        /* A failure counts from the next turn, in which a goodbye may still come. */
        int failures = network->failures;
        bool moved = ucx.ucp_worker_progress(network->worker);
        if (!moved && !link->messages.first && !table->failure &&
            (failures != link->failures_seen || link->reported_lost >= 0))
            link->failures_seen = failures, report_loss(link);
    }
    link->lent = pop(&link->messages);
    pthread_mutex_unlock(&network->lock);
    return link->lent ? link->lent->data : NULL;
}

static rmacore_link_request receive_into(rmacore_link *table, int64_t rank,
                                         rmacore_link_channel channel, char *data, int64_t nbytes)
{
    Member *member = &((UcxLink *)table)->members[rank];
    int lane = (int)channel - RMACORE_LINK_PAYLOADS;
    Network *network = lock(table);
    Parcel *room = new_parcel(member->process, 0);
    if (room) {
        room->at = data, room->left = nbytes;
        push(&member->awaited[lane], room);
        for (Parcel *early; room->left && (early = pop(&member->arrived[lane])); free(early))
            take_data(member, &member->awaited[lane], NULL, early->data, early->left);
    }
    pthread_mutex_unlock(&network->lock);
    /* Without memory, it is a request that never ends. */
    static Parcel endless = {.left = 1};
    return (uintptr_t)(room ? room : &endless);
}

static bool has_ended(rmacore_link *table, rmacore_link_request request)
{
    Parcel *parcel = (Parcel *)(uintptr_t)request;
    Network *network = lock(table);
    bool ended = !parcel->left;
    pthread_mutex_unlock(&network->lock);
    if (ended)
        free(parcel);
    return ended;
}

/* A receive stays in its queue, and goes with the link. */
static void give_up(rmacore_link *table, rmacore_link_request request, bool is_receive)
{
    Parcel *parcel = (Parcel *)(uintptr_t)request;
    Network *network = lock(table);
    parcel->is_given_up = true;
    if (!parcel->left)
        free(parcel);
    pthread_mutex_unlock(&network->lock);
}

/* Opening and closing */

Status network_open(Network *network)
{
    ContextParams context = {CONTEXT_HAS_FEATURES, FEATURE_ACTIVE_MESSAGES};
    WorkerParams worker = {WORKER_HAS_THREAD_MODE, THREADS_TAKE_TURNS};
    HandlerParams handler = {HANDLER_HAS_ALL, 0, WHOLE_MESSAGES, on_arrival, network};
    pthread_mutex_init(&network->lock, NULL);
    pthread_condattr_t clock;
    pthread_condattr_init(&clock);
    pthread_condattr_setclock(&clock, CLOCK_MONOTONIC);
    pthread_cond_init(&network->has_no_links, &clock);
    for (int rank = 0; rank < network->size; rank++)
        network->processes[rank].network = network;
    void *config;
    Status status = ucx.ucp_config_read(NULL, NULL, &config);
    if (status)
        return status;
    status = ucx.ucp_init_version(1, 13, &context, config, &network->context);
    ucx.ucp_config_release(config);
    status = status ? status : ucx.ucp_worker_create(network->context, &worker, &network->worker);
    return status ? status : ucx.ucp_worker_set_am_recv_handler(network->worker, &handler);
}

void network_connect(Network *network, int rank, const void *address)
{
    Process *process = &network->processes[rank];
    EndpointParams params = {ENDPOINT_HAS_ALL, address, REPORT_FAILED_PEERS, {on_failure, process}};
    Status status = ucx.ucp_ep_create(network->worker, &params, &process->endpoint);
    if (status)
        process->endpoint = NULL, on_failure(process, NULL, status);
}

static void on_ended(void *request, Status status, void *network)
{
    ucx.ucp_request_free(request);
    ((Network *)network)->unfinished--;
}

/* Flushes or closes the endpoints of the processes that have failed, or of the others. */
static void for_endpoints(Network *network, bool failed, bool closes)
{
    RequestParams params = {REQUEST_HAS_CALLBACK | REQUEST_HAS_FLAGS, closes ? CLOSE_BY_FORCE : 0,
                            .cb = on_ended, .user_data = network};
    for (Process *each = network->processes; each < network->processes + network->size; each++)
        if (each->endpoint && (bool)each->failed == failed) {
            void *request = (closes ? ucx.ucp_ep_close_nbx : ucx.ucp_ep_flush_nbx)(each->endpoint, &params);
            network->unfinished += request && !IS_ERROR(request);
            each->endpoint = closes ? NULL : each->endpoint;
        }
}

static void finish(Network *network)
{
    for (double end = now() + PARTING_SECONDS; network->unfinished && now() < end;)
        if (!ucx.ucp_worker_progress(network->worker))
            sched_yield();
}

void network_close(Network *network)
{
    for_endpoints(network, true, true);
    for_endpoints(network, false, false);
    finish(network);
    for_endpoints(network, false, true);
    for_endpoints(network, true, true);
    finish(network);
    if (network->worker)
        ucx.ucp_worker_destroy(network->worker);
    if (network->context)
        ucx.ucp_cleanup(network->context);
    free(network);
}

rmacore_link *link_open(Network *network, uint64_t team, const int32_t *members, int size,
                        int64_t max_message_bytes)
{
    UcxLink *link = calloc(1, sizeof *link + (size_t)size * sizeof(Member));
    if (!link)
        return NULL;
    link->table = (rmacore_link){RMACORE_LINK_VERSION, max_message_bytes, NULL, -1,
                                 send_to, receive, receive_into, has_ended, give_up};
    link->network = network, link->team = team, link->size = size, link->reported_lost = -1;
    for (int rank = 0; rank < size; rank++) {
        link->members[rank].process = &network->processes[members[rank]];
        link->rank = members[rank] == network->rank ? rank : link->rank;
    }
    lock(&link->table);
    bool is_open = network->links || start_beating(network);
    if (is_open)
        link->next = network->links, network->links = link;
    pthread_mutex_unlock(&network->lock);
    return is_open ? &link->table : (free(link), NULL);
}

void link_close(rmacore_link *table, bool has_failed)
{
    UcxLink *link = (UcxLink *)table;
    Network *network = lock(table);
    Envelope goodbye = {.team = link->team, .member = link->rank, .kind = KIND_GOODBYE};
    goodbye.lost = table->lost < 0 && has_failed ? link->rank : table->lost;
    for (Member *member = link->members; member < link->members + link->size; member++) {
        if (member->process->endpoint && !member->has_left)
            tell(member->process, goodbye);
        for (int lane = 0; lane < 2; lane++)
            clear(&member->arrived[lane]), clear(&member->awaited[lane]);
    }
    UcxLink **place = &network->links;
    while (*place != link)
        place = &(*place)->next;
    *place = link->next;
    clear(&link->messages);
    free(link->lent);
    free(link);
    bool is_last = !network->links;
    pthread_mutex_unlock(&network->lock);
    if (is_last) {
        pthread_cond_signal(&network->has_no_links);
        pthread_join(network->heart, NULL);
        network_close(network);
    }
}
