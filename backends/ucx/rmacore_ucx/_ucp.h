/* The part of UCX's interface that the link uses, so that rmacore builds without UCX's headers.
 * tests/ucx/declarations.c checks it against them. UCX reads only the fields that a mask names, so
 * each struct ends with the last one that is needed. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef int8_t Status;
/* A call that may take time gives NULL, a request, or a negative status in place of a pointer. */
#define IS_ERROR(result) ((uintptr_t)(result) >= (uintptr_t)-100)

enum {
    CONTEXT_HAS_FEATURES = 1 << 0,
    FEATURE_ACTIVE_MESSAGES = 1 << 6,
    WORKER_HAS_THREAD_MODE = 1 << 0,
    THREADS_TAKE_TURNS = 1,
    ENDPOINT_HAS_ALL = 7,
    REPORT_FAILED_PEERS = 1,
    HANDLER_HAS_ALL = 15,
    WHOLE_MESSAGES = 1 << 0,
    ARRIVAL_IS_RENDEZVOUS = 1 << 17,
    REQUEST_HAS_CALLBACK = 1 << 1 | 1 << 2,
    REQUEST_HAS_FLAGS = 1 << 4,
    SEND_EAGERLY = 1 << 1,
    CLOSE_BY_FORCE = 1 << 0,
};

typedef struct {
    uint64_t field_mask, features;
} ContextParams;

typedef struct {
    uint64_t field_mask;
    int thread_mode;
} WorkerParams;

typedef struct {
    uint64_t field_mask;
    const void *address;
    int err_mode;
    struct {
        void (*cb)(void *arg, void *endpoint, Status status);
        void *arg;
    } err_handler;
} EndpointParams;

typedef struct {
    uint64_t recv_attr;
} Arrival;

typedef struct {
    uint64_t field_mask;
    unsigned id;
    uint32_t flags;
    Status (*cb)(void *arg, const void *header, size_t header_bytes, void *data, size_t nbytes,
                 const Arrival *arrival);
    void *arg;
} HandlerParams;

typedef struct {
    uint32_t op_attr_mask, flags;
    void *request;
    void (*cb)(void *request, Status status, void *user_data);
    uint64_t datatype;
    void *user_data;
} RequestParams;

/* Each function's result, its name, and its parameters. */
#define UCX_FUNCTIONS(X)                                                                           \
    X(const char *, ucs_status_string, Status)                                                     \
    X(Status, ucp_config_read, const char *, const char *, void *)                                 \
    X(void, ucp_config_release, void *)                                                            \
    X(Status, ucp_init_version, unsigned, unsigned, const void *, const void *, void *)            \
    X(void, ucp_cleanup, void *)                                                                   \
    X(Status, ucp_worker_create, void *, const void *, void *)                                     \
    X(void, ucp_worker_destroy, void *)                                                            \
    X(Status, ucp_worker_get_address, void *, void *, size_t *)                                    \
    X(void, ucp_worker_release_address, void *, void *)                                            \
    X(Status, ucp_worker_set_am_recv_handler, void *, const void *)                                \
    X(unsigned, ucp_worker_progress, void *)                                                       \
    X(Status, ucp_ep_create, void *, const void *, void *)                                         \
    X(void *, ucp_ep_flush_nbx, void *, const void *)                                              \
    X(void *, ucp_ep_close_nbx, void *, const void *)                                              \
    X(void *, ucp_am_send_nbx, void *, unsigned, const void *, size_t, const void *, size_t,       \
      const void *)                                                                                \
    X(void, ucp_request_free, void *)
