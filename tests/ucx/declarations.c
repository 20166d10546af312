/* Compiles only if the backend's declarations agree with UCX's own headers. */
#include <ucp/api/ucp.h>

#include "_ucp.h"

#define SAME(ours, theirs) _Static_assert((int64_t)(ours) == (int64_t)(theirs), #ours)
#define FIELD(ours, theirs, field)                                                                 \
    SAME(offsetof(ours, field), offsetof(theirs, field));                                          \
    SAME(sizeof(((ours *)0)->field), sizeof(((theirs *)0)->field))

SAME(sizeof(Status), sizeof(ucs_status_t));
SAME(-100, UCS_ERR_LAST);
SAME(0, UCS_OK);
SAME(CONTEXT_HAS_FEATURES, UCP_PARAM_FIELD_FEATURES);
SAME(FEATURE_ACTIVE_MESSAGES, UCP_FEATURE_AM);
SAME(WORKER_HAS_THREAD_MODE, UCP_WORKER_PARAM_FIELD_THREAD_MODE);
SAME(THREADS_TAKE_TURNS, UCS_THREAD_MODE_SERIALIZED);
SAME(ENDPOINT_HAS_ALL, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                           UCP_EP_PARAM_FIELD_ERR_HANDLER);
SAME(REPORT_FAILED_PEERS, UCP_ERR_HANDLING_MODE_PEER);
SAME(HANDLER_HAS_ALL, UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                          UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG);
SAME(WHOLE_MESSAGES, UCP_AM_FLAG_WHOLE_MSG);
SAME(ARRIVAL_IS_RENDEZVOUS, UCP_AM_RECV_ATTR_FLAG_RNDV);
SAME(REQUEST_HAS_CALLBACK, UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA);
SAME(REQUEST_HAS_FLAGS, UCP_OP_ATTR_FIELD_FLAGS);
SAME(SEND_EAGERLY, UCP_AM_SEND_FLAG_EAGER);
SAME(CLOSE_BY_FORCE, UCP_EP_CLOSE_FLAG_FORCE);

FIELD(ContextParams, ucp_params_t, field_mask);
FIELD(ContextParams, ucp_params_t, features);
FIELD(WorkerParams, ucp_worker_params_t, field_mask);
FIELD(WorkerParams, ucp_worker_params_t, thread_mode);
FIELD(EndpointParams, ucp_ep_params_t, field_mask);
FIELD(EndpointParams, ucp_ep_params_t, address);
FIELD(EndpointParams, ucp_ep_params_t, err_mode);
FIELD(EndpointParams, ucp_ep_params_t, err_handler.cb);
FIELD(EndpointParams, ucp_ep_params_t, err_handler.arg);
FIELD(Arrival, ucp_am_recv_param_t, recv_attr);
FIELD(HandlerParams, ucp_am_handler_param_t, field_mask);
FIELD(HandlerParams, ucp_am_handler_param_t, id);
FIELD(HandlerParams, ucp_am_handler_param_t, flags);
FIELD(HandlerParams, ucp_am_handler_param_t, cb);
FIELD(HandlerParams, ucp_am_handler_param_t, arg);
FIELD(RequestParams, ucp_request_param_t, op_attr_mask);
FIELD(RequestParams, ucp_request_param_t, flags);
FIELD(RequestParams, ucp_request_param_t, cb);
FIELD(RequestParams, ucp_request_param_t, user_data);

/* Each function exists, takes so many arguments, and has a result of that size. */
#define ZEROS(...) PICK(__VA_ARGS__, (0, 0, 0, 0, 0, 0, 0), , (0, 0, 0, 0, 0), , (0, 0, 0), (0, 0), (0), )
#define PICK(a, b, c, d, e, f, g, zeros, ...) zeros
#define CHECK(result, name, ...) SAME(sizeof(result), sizeof(name ZEROS(__VA_ARGS__)));
UCX_FUNCTIONS(CHECK)
