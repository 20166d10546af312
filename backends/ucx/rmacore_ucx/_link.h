/* Links over UCX's active messages. A team and those that are split from it share a network. */
#pragma once

#include <pthread.h>

#include "_ucp.h"
#include "rmacore_link.h"

#define TOKEN_BYTES 16

#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
typedef struct {
    UCX_FUNCTIONS(DECLARE)
} Library;
extern Library ucx;

typedef struct Network Network;
typedef struct UcxLink UcxLink;

/* Another process of the network. */
typedef struct {
    Network *network;
    void *endpoint;
    uint32_t sent, received; /* counts of envelopes, which wrap */
    bool is_told;            /* whether anything has been sent to it in this beat */
    int64_t silent_beats;
    int failed; /* 0, or its place among the network's failures */
    char why[120];
} Process;

struct Network {
    pthread_mutex_t lock; /* over all of it, its links and their requests */
    pthread_t heart;      /* It beats for as long as there is a link. */
    pthread_cond_t has_no_links;
    void *context, *worker;
    unsigned char token[TOKEN_BYTES]; /* known to its processes alone */
    int rank, size, failures;
    int64_t unfinished; /* calls of UCX's that will call back */
    double patience;
    UcxLink *links;
    Process processes[];
};

/* Makes the context and the worker. */
Status network_open(Network *network);
void network_connect(Network *network, int rank, const void *address);
/* Only for one that has no link: the last link to close does it. */
void network_close(Network *network);

/* `members` has the network's rank for each of the team's. NULL if there is no memory or thread. */
rmacore_link *link_open(Network *network, uint64_t team, const int32_t *members, int size,
                        int64_t max_message_bytes);
/* With `has_failed`, the other members count this rank as lost. */
void link_close(rmacore_link *link, bool has_failed);
