// A strict stand-in for libcuda, for tests only. It encodes a reading of NVIDIA's documents, and
// takes the worst that they allow. It shows nothing of a GPU's memory ordering, scheduling or speed.
//
// STANDIN_GPUS       how many GPUs there are
// STANDIN_ONE_QUEUE  all streams of a process share one first-in, first-out queue
// STANDIN_LACKS      any of: peer atomics flush memops nor mps
// STANDIN_DRIVER     the version of CUDA that it claims, such as 12020
// STANDIN_IDLE       while it is set, launches and events do nothing, so as to time the host alone
// CUDA_VISIBLE_DEVICES, as numbers, is read by cuInit.
#pragma once

#include <cuda.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

namespace standin {

// A GPU address is the address of its backing plus this, so that the host faults on one.
const uint64_t DEVICE_BIT = 1ull << 55;

// A kernel's bad access. As on a GPU, every later call of the process fails.
struct Fault {
    std::string what;
};
extern std::atomic<CUresult> sticky_error;

int gpu_count();
int physical(int device);  // Its number among all the GPUs, hidden ones included.
bool is_idle();
bool lacks(const char *feature);
int current_device();  // -1 if the thread has no context.

// Says why on stderr, and returns `error`.
CUresult refuse(CUresult error, const std::string &why);

// The backing of `nbytes` at a GPU address. Throws Fault outside an allocation, or if misaligned.
void *resolve(uint64_t address, size_t nbytes, size_t alignment);

CUresult enqueue(CUstream stream, std::function<void()> work, bool is_wait = false);
bool wait_is_pending();
void drain_all();

}  // namespace standin

#define NEEDS_CONTEXT()                                                                          \
    do {                                                                                         \
        if (standin::current_device() < 0)                                                       \
            return standin::refuse(                                                              \
                CUDA_ERROR_INVALID_CONTEXT, std::string(__func__) + " with no current context"); \
        if (CUresult error = standin::sticky_error) return error;                                \
    } while (0)

// For the calls that a real driver may hold until every stream is idle.
#define MAY_SYNCHRONISE()                                                                     \
    do {                                                                                      \
        NEEDS_CONTEXT();                                                                      \
        if (standin::wait_is_pending())                                                       \
            return standin::refuse(                                                           \
                CUDA_ERROR_NOT_PERMITTED, std::string(__func__) + " behind a pending wait");  \
    } while (0)
