// Streams, events and stream memory operations. A queue is a thread that does its tasks in order.

#include <signal.h>
#include <unistd.h>

#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "standin.h"

using namespace standin;

// The moment when a stream has done so many tasks.
struct Point {
    CUstream stream;
    uint64_t count;
};

struct Task {
    CUstream stream;
    std::vector<Point> after;
    std::function<void()> work;
    bool is_wait;
};

struct Queue {
    std::deque<Task> tasks;
    std::condition_variable filled;
    bool running = false;
};

struct CUstream_st {
    Queue *queue;
    bool joins_default;
    int device;
    bool capturing = false, is_ruined = false;
    uint64_t submitted = 0, done = 0;
};

struct CUevent_st {
    int device;
    Point point = {};
    bool is_captured = false;
};

namespace {

// So many tasks may be pending on a stream. The next one blocks its caller.
const uint64_t LAUNCH_QUEUE = 1000;

// Never destroyed, since the queues' threads outlive main.
std::mutex &lock = *new std::mutex;
auto &progressed = *new std::condition_variable;
auto &streams = *new std::set<CUstream>;
std::vector<CUstream> &joiners = *new std::vector<CUstream>;
std::atomic<int> pending_waits;

CUstream new_stream(bool joins_default) {
    static Queue *shared = getenv("STANDIN_ONE_QUEUE") ? new Queue : nullptr;
    CUstream stream = new CUstream_st{shared ? shared : new Queue, joins_default, current_device()};
    streams.insert(stream);
    if (joins_default) joiners.push_back(stream);
    return stream;
}

CUstream default_stream() {
    static auto &of_device = *new std::map<int, CUstream>;
    CUstream &stream = of_device[current_device()];
    return stream ? stream : stream = new_stream(false);
}

CUstream per_thread_stream() {
    static thread_local std::map<int, CUstream> of_device;
    CUstream &stream = of_device[current_device()];
    return stream ? stream : stream = new_stream(true);
}

CUstream find(CUstream handle) {
    if (!handle || handle == CU_STREAM_LEGACY) return default_stream();
    if (handle == CU_STREAM_PER_THREAD) return per_thread_stream();
    return streams.count(handle) && handle->device == current_device() ? handle : nullptr;
}

// The capture that a use of this stream would touch: its own, or one that it waits for.
CUstream capture_of(CUstream stream) {
    if (stream == default_stream())
        for (CUstream other : joiners)
            if (other->capturing && other->device == stream->device) return other;
    return stream->capturing ? stream : nullptr;
}

CUresult ruin(CUstream capture) {
    capture->is_ruined = true;
    return refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a call that ruins a stream's capture");
}

bool reached(const std::vector<Point> &points) {
    for (Point point : points)
        if (point.stream && point.stream->done < point.count) return false;
    return true;
}

// The default stream and the blocking streams wait for each other.
std::vector<Point> implied_by(CUstream stream) {
    std::vector<Point> points{{stream, stream->submitted}};
    if (stream->joins_default) points.push_back({default_stream(), default_stream()->submitted});
    if (stream == default_stream())
        for (CUstream other : joiners)
            if (other->device == stream->device) points.push_back({other, other->submitted});
    return points;
}

void serve(Queue *queue) {
    sigset_t all;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    std::unique_lock guard(lock);
    for (;;) {
        queue->filled.wait(guard, [&] { return !queue->tasks.empty(); });
        Task task = std::move(queue->tasks.front());
        queue->tasks.pop_front();
        progressed.wait(guard, [&] { return reached(task.after); });
        if (task.work && !sticky_error) {
            guard.unlock();
            try {
                task.work();
            } catch (const Fault &fault) {
                sticky_error = refuse(CUDA_ERROR_ILLEGAL_ADDRESS, fault.what);
            }
            guard.lock();
        }
        pending_waits -= task.is_wait;
        task.stream->done++;
        progressed.notify_all();
    }
}

// What is captured is accepted, and never runs.
void submit(
    std::unique_lock<std::mutex> &guard, CUstream stream, std::function<void()> work, bool is_wait,
    Point also_after = {}) {
    if (stream->capturing) return;
    progressed.wait(guard, [&] { return stream->submitted - stream->done < LAUNCH_QUEUE; });
    Task task{stream, implied_by(stream), std::move(work), is_wait};
    task.after.push_back(also_after);
    stream->submitted++;
    pending_waits += is_wait;
    Queue *queue = stream->queue;
    queue->tasks.push_back(std::move(task));
    if (!queue->running) std::thread(serve, queue).detach();
    queue->running = true;
    queue->filled.notify_one();
}

bool satisfies(uint64_t word, uint64_t value, unsigned comparison) {
    switch (comparison) {
        case CU_STREAM_WAIT_VALUE_GEQ: return (int64_t)(word - value) >= 0;
        case CU_STREAM_WAIT_VALUE_EQ: return word == value;
        case CU_STREAM_WAIT_VALUE_AND: return word & value;
        default: return ~(word | value);
    }
}

std::atomic<uint64_t> *word_at(CUdeviceptr address) {
    return (std::atomic<uint64_t> *)resolve(address, 8, 8);
}

CUresult check_memop(CUdeviceptr address) {
    if (lacks("memops")) return CUDA_ERROR_NOT_SUPPORTED;
    try {
        word_at(address);
    } catch (const Fault &fault) {
        return refuse(CUDA_ERROR_INVALID_VALUE, fault.what);
    }
    return CUDA_SUCCESS;
}

}  // namespace

#define LOCK_AND_FIND(stream)    \
    NEEDS_CONTEXT();             \
    std::unique_lock guard(lock); \
    if (!(stream = find(stream))) return refuse(CUDA_ERROR_INVALID_HANDLE, "no such stream here")

CUresult standin::enqueue(CUstream stream, std::function<void()> work, bool is_wait) {
    LOCK_AND_FIND(stream);
    if (!is_idle()) submit(guard, stream, std::move(work), is_wait);
    return CUDA_SUCCESS;
}

bool standin::wait_is_pending() { return pending_waits; }

void standin::drain_all() {
    std::unique_lock guard(lock);
    std::vector<Point> ends;
    for (CUstream stream : streams) ends.push_back({stream, stream->submitted});
    progressed.wait(guard, [&] { return reached(ends); });
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    MAY_SYNCHRONISE();
    std::lock_guard guard(lock);
    *stream = new_stream(!(flags & CU_STREAM_NON_BLOCKING));
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
    LOCK_AND_FIND(stream);
    if (CUstream capture = capture_of(stream)) return ruin(capture);
    if (reached(implied_by(stream))) return sticky_error;
    guard.unlock();
    // The "GPU" needs a core, which the poller may be holding.
    std::this_thread::yield();
    return CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
    LOCK_AND_FIND(stream);
    if (CUstream capture = capture_of(stream)) return ruin(capture);
    progressed.wait(guard, [ends = implied_by(stream)] { return reached(ends); });
    return sticky_error;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    LOCK_AND_FIND(stream);
    stream->capturing = true;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    LOCK_AND_FIND(stream);
    *graph = nullptr;
    stream->capturing = false;
    return std::exchange(stream->is_ruined, false) ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    LOCK_AND_FIND(stream);
    if (!stream->capturing && capture_of(stream)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    *status = stream->capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned) {
    NEEDS_CONTEXT();
    *event = new CUevent_st{current_device()};
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    LOCK_AND_FIND(stream);
    if (event->device != stream->device)
        return refuse(CUDA_ERROR_INVALID_HANDLE, "an event of another context");
    if (is_idle()) return CUDA_SUCCESS;
    event->is_captured = stream->capturing;
    submit(guard, stream, nullptr, false);
    event->point = {stream, stream->submitted};
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    NEEDS_CONTEXT();
    std::lock_guard guard(lock);
    if (event->is_captured) return refuse(CUDA_ERROR_CAPTURED_EVENT, "a query of a captured event");
    return reached({event->point}) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
    NEEDS_CONTEXT();
    std::unique_lock guard(lock);
    progressed.wait(guard, [point = event->point] { return reached({point}); });
    return sticky_error;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    LOCK_AND_FIND(stream);
    submit(guard, stream, nullptr, false, event->point);
    return CUDA_SUCCESS;
}

// For the substitute of CuPy, which does its arithmetic in these.
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
    return enqueue(stream, [=] { function(argument); });
}

CUresult cuStreamWriteValue64(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned flags) {
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    if (CUresult error = check_memop(address)) return error;
    return enqueue(stream, [=] { *word_at(address) = value; });
}

CUresult cuStreamWaitValue64(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned flags) {
    unsigned comparison = flags & ~CU_STREAM_WAIT_VALUE_FLUSH;
    if (comparison > CU_STREAM_WAIT_VALUE_NOR) return CUDA_ERROR_INVALID_VALUE;
    if (comparison != flags && lacks("flush")) return CUDA_ERROR_NOT_SUPPORTED;
    if (comparison == CU_STREAM_WAIT_VALUE_NOR && lacks("nor")) return CUDA_ERROR_NOT_SUPPORTED;
    if (CUresult error = check_memop(address)) return error;
    auto wait = [=] {
        while (!satisfies(*word_at(address), value, comparison)) usleep(100);
    };
    return enqueue(stream, wait, true);
}

CUresult cuStreamBatchMemOp(
    CUstream stream, unsigned count, CUstreamBatchMemOpParams *operations, unsigned flags) {
    if (flags || count >= 256) return CUDA_ERROR_INVALID_VALUE;
    for (unsigned index = 0; index < count; index++) {
        auto &wait = operations[index].waitValue;
        if (wait.operation != CU_STREAM_MEM_OP_WAIT_VALUE_64) return CUDA_ERROR_NOT_SUPPORTED;
        if (CUresult error = cuStreamWaitValue64(stream, wait.address, wait.value64, wait.flags))
            return error;
    }
    return CUDA_SUCCESS;
}
