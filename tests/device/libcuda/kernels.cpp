// The backend's own kernel source, built for the host. A launch runs its threads one by one, last
// first, which is sound because they share nothing but atomics.

#include <elf.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <string_view>
#include <vector>

#include "standin.h"

// What CUDA C++ and _primitives.cuh give the kernels.

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)

typedef unsigned long long u64;
typedef long long i64;

struct Index {
    unsigned x;
};
static thread_local Index threadIdx, blockIdx, blockDim, gridDim;

template <typename T>
T *at(u64 address) {
    return (T *)standin::resolve(address, sizeof(T), alignof(T));
}

static u64 load_relaxed(const u64 *word) { return __atomic_load_n(word, __ATOMIC_RELAXED); }
static void store_release(u64 *word, u64 value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }
static bool block_sees(const u64 *word) { return load_relaxed(word); }
static void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
static void __nanosleep(unsigned) { usleep(100); }
static float widen_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

static unsigned short narrow_to_half(float value) {
    return __builtin_bit_cast(unsigned short, (_Float16)value);
}

template <typename Real>
Real rounded_product(Real a, Real b) {
    volatile Real product = a * b;
    return product;
}

static u64 nanoseconds_now() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

static std::mutex &this_gpu = *new std::mutex;

// Between GPUs that lack atomics, an update is a load and a store with room for a race. One
// GPU's updates are still atomic with each other.
template <typename T, typename Change>
T change_atomically(T *word, Change change) {
    static const bool torn = standin::lacks("atomics");
    static thread_local u64 next_pause;
    T old, next;
    __atomic_load(word, &old, __ATOMIC_SEQ_CST);
    if (torn) {
        std::lock_guard guard(this_gpu);
        old = *word;
        if (nanoseconds_now() > next_pause) {
            usleep(200);
            next_pause = nanoseconds_now() + 200'000;
        }
        *word = change(old);
        return old;
    }
    do next = change(old);
    while (!__atomic_compare_exchange(word, &old, &next, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST));
    return old;
}

template <typename T>
T atomicAdd_system(T *word, T amount) {
    return change_atomically(word, [=](T old) { return old + amount; });
}

template <typename T>
T atomicExch_system(T *word, T value) {
    return change_atomically(word, [=](T) { return value; });
}

template <typename T>
T atomicCAS_system(T *word, T expected, T value) {
    return change_atomically(word, [=](T old) { return old == expected ? value : old; });
}

// There is no atomic of narrower scope: other GPUs and the CPU use every word that has one.

#include "_copy.cuh"
#include "_reduce.cuh"
#include "_cast.cuh"
#include "_words.cuh"
#include "_fetch.cuh"

using namespace standin;

struct CUmod_st {
    std::string image;
    int device;
};

struct CUfunc_st {
    size_t argument_bytes;
    void (*run)(const void *argument);
    bool launched = false, is_wait = false;
    int device = -1;
};

template <typename Argument, void (*kernel)(Argument)>
CUfunc_st function_of() {
    return {sizeof(Argument), [](const void *argument) { kernel(*(const Argument *)argument); }};
}

static auto &functions = *new std::map<std::string, CUfunc_st>{
    {"rmacore_copy", function_of<Single, rmacore_copy>()},
    {"rmacore_copy_batch", function_of<Batch, rmacore_copy_batch>()},
    {"rmacore_reduce", function_of<Single, rmacore_reduce>()},
    {"rmacore_cast", function_of<Cast, rmacore_cast>()},
    {"rmacore_signal", function_of<Signals, rmacore_signal>()},
    {"rmacore_wait", function_of<Wait, rmacore_wait>()},
    {"rmacore_update", function_of<Update, rmacore_update>()},
    {"rmacore_fetch", function_of<Fetch, rmacore_fetch>()},
};

extern "C" size_t standin_argument_bytes(const char *name) {
    return functions.at(name).argument_bytes;
}

// The machine code is never run. It is only searched for the kernels' names.
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    MAY_SYNCHRONISE();
    auto *header = (const Elf64_Ehdr *)image;
    if (memcmp(image, ELFMAG, SELFMAG) || header->e_machine != EM_CUDA) return CUDA_ERROR_INVALID_IMAGE;
    *module = new CUmod_st{std::string((const char *)image, header->e_shoff), current_device()};
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    MAY_SYNCHRONISE();
    if (!functions.count(name) || module->image.find(name) == std::string::npos)
        return CUDA_ERROR_NOT_FOUND;
    *function = new CUfunc_st(functions[name]);
    (*function)->device = module->device;
    (*function)->is_wait = !strcmp(name, "rmacore_wait");
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(
    CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
    unsigned threads_y, unsigned threads_z, unsigned shared, CUstream stream, void **arguments,
    void **extra) {
    if (is_idle()) return CUDA_SUCCESS;
    if (function->device != current_device())
        return refuse(CUDA_ERROR_INVALID_HANDLE, "a kernel of another context");
    // Loading is lazy.
    if (!function->launched) MAY_SYNCHRONISE();
    function->launched = true;
    if (!blocks || !threads || threads > THREADS || blocks_y * blocks_z * threads_y * threads_z != 1 ||
        shared || extra)
        return refuse(CUDA_ERROR_INVALID_VALUE, "a launch of a shape that the kernels do not have");
    auto *words = (const u64 *)arguments[0];
    std::vector<u64> argument(words, words + function->argument_bytes / sizeof(u64));
    auto run = [=] {
        gridDim.x = blocks;
        blockDim.x = threads;
        for (blockIdx.x = blocks; blockIdx.x--;)
            for (threadIdx.x = threads; threadIdx.x--;) function->run(argument.data());
    };
    return enqueue(stream, run, function->is_wait);
}
