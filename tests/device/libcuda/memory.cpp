// GPU memory, pinned memory and IPC. An allocation is a file in memory, after a page of its own.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "standin.h"

using namespace standin;

namespace {

const size_t CAPACITY = 8ull << 30, HEADER = 64 << 10, MOST_SPOILT = 1 << 20;

enum Kind { OWN, IMPORTED, PINNED, REGISTERED };

struct Handle {
    int process, descriptor, device;
    uint64_t serial, nbytes;
};

struct Header {
    std::atomic<int> importers;
    std::atomic<uint64_t> serial;
};

struct Range {
    Kind kind;
    size_t nbytes;
    int device;
    Handle handle = {};
    int opens = 1;
};

std::mutex &ranges_lock = *new std::mutex;
auto &ranges = *new std::map<uint64_t, Range>;  // By the address of the backing.
std::atomic<uint64_t> removals, serials;
size_t in_use;

auto containing(uint64_t host) {
    auto after = ranges.upper_bound(host);
    if (after == ranges.begin()) return ranges.end();
    auto range = std::prev(after);
    return host - range->first < range->second.nbytes ? range : ranges.end();
}

auto starting_at(uint64_t host, Kind kind) {
    auto range = ranges.find(host);
    return range != ranges.end() && range->second.kind == kind ? range : ranges.end();
}

Header *header_of(uint64_t host) { return (Header *)(host - HEADER); }

uint64_t map_file(int descriptor, size_t nbytes) {
    void *start = mmap(nullptr, HEADER + nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    return start == MAP_FAILED ? 0 : (uint64_t)start + HEADER;
}

void remove(decltype(ranges.begin()) range) {
    ranges.erase(range);
    removals++;
}

}  // namespace

void *standin::resolve(uint64_t address, size_t nbytes, size_t alignment) {
    struct Known {
        uint64_t begin, end;
    };
    static thread_local Known known[4];
    static thread_local uint64_t known_at, turn;
    if (address & (alignment - 1)) throw Fault{"a misaligned access at " + std::to_string(address)};
    if (known_at != removals.load(std::memory_order_relaxed)) {
        known_at = removals;
        std::fill_n(known, 4, Known{});
    }
    uint64_t host = address ^ DEVICE_BIT;
    for (Known range : known)
        if (range.begin <= host && host + nbytes <= range.end) return (void *)host;
    std::lock_guard guard(ranges_lock);
    auto range = containing(host);
    if (range == ranges.end() || host + nbytes > range->first + range->second.nbytes)
        throw Fault{"an access outside every allocation, at " + std::to_string(address)};
    known[turn++ % 4] = {range->first, range->first + range->second.nbytes};
    return (void *)host;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t nbytes) {
    MAY_SYNCHRONISE();
    if (!nbytes) return CUDA_ERROR_INVALID_VALUE;
    std::lock_guard guard(ranges_lock);
    if (nbytes > CAPACITY - in_use) return CUDA_ERROR_OUT_OF_MEMORY;
    int descriptor = memfd_create("stand-in GPU memory", MFD_CLOEXEC);
    if (descriptor < 0 || ftruncate(descriptor, HEADER + nbytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    uint64_t host = map_file(descriptor, nbytes);
    if (!host) return CUDA_ERROR_OUT_OF_MEMORY;
    memset((void *)host, 0xa5, std::min(nbytes, MOST_SPOILT));  // Nothing promises zeros.
    Handle handle{getpid(), descriptor, physical(current_device()), ++serials, nbytes};
    header_of(host)->serial = handle.serial;
    ranges[host] = {OWN, nbytes, current_device(), handle};
    in_use += nbytes;
    *address = host | DEVICE_BIT;
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    MAY_SYNCHRONISE();
    drain_all();
    std::lock_guard guard(ranges_lock);
    auto range = starting_at(address ^ DEVICE_BIT, OWN);
    if (range == ranges.end()) return CUDA_ERROR_INVALID_VALUE;
    if (header_of(range->first)->importers)
        return refuse(CUDA_ERROR_NOT_PERMITTED, "cuMemFree of memory that a peer still has open");
    munmap(header_of(range->first), HEADER + range->second.nbytes);
    close(range->second.handle.descriptor);
    in_use -= range->second.nbytes;
    remove(range);
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    NEEDS_CONTEXT();
    std::lock_guard guard(ranges_lock);
    *free = CAPACITY - in_use;
    *total = CAPACITY;
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **host, size_t nbytes, unsigned flags) {
    MAY_SYNCHRONISE();
    if (!(flags & CU_MEMHOSTALLOC_DEVICEMAP)) return CUDA_ERROR_INVALID_VALUE;
    *host = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*host == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    memset(*host, 0xa5, std::min(nbytes, MOST_SPOILT));
    std::lock_guard guard(ranges_lock);
    ranges[(uint64_t)*host] = {PINNED, nbytes, current_device()};
    return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *pointer, size_t nbytes, unsigned flags) {
    MAY_SYNCHRONISE();
    uint64_t host = (uint64_t)pointer;
    if (!(flags & CU_MEMHOSTREGISTER_DEVICEMAP) || (host | nbytes) % getpagesize())
        return CUDA_ERROR_INVALID_VALUE;
    std::lock_guard guard(ranges_lock);
    auto next = ranges.lower_bound(host);
    if (containing(host) != ranges.end() || (next != ranges.end() && next->first < host + nbytes))
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    ranges[host] = {REGISTERED, nbytes, current_device()};
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *host) {
    MAY_SYNCHRONISE();
    std::lock_guard guard(ranges_lock);
    auto range = starting_at((uint64_t)host, REGISTERED);
    if (range == ranges.end()) return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    remove(range);
    return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *host, unsigned flags) {
    NEEDS_CONTEXT();
    std::lock_guard guard(ranges_lock);
    auto range = containing((uint64_t)host);
    if (flags || range == ranges.end() || range->second.kind < PINNED) return CUDA_ERROR_INVALID_VALUE;
    *address = (uint64_t)host | DEVICE_BIT;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    std::lock_guard guard(ranges_lock);
    auto range = containing(address ^ DEVICE_BIT);
    if (range == ranges.end()) return CUDA_ERROR_INVALID_VALUE;
    if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *(int *)value = range->second.device;
    else if (attribute == CU_POINTER_ATTRIBUTE_IS_MANAGED) *(bool *)value = false;
    else return refuse(CUDA_ERROR_INVALID_VALUE, "a pointer attribute that it does not know");
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char byte, size_t nbytes, CUstream stream) {
    MAY_SYNCHRONISE();
    return enqueue(stream, [=] { memset(resolve(address, nbytes, 1), byte, nbytes); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t nbytes, CUstream stream) {
    NEEDS_CONTEXT();
    return enqueue(
        stream, [=] { memcpy(resolve(target, nbytes, 1), resolve(source, nbytes, 1), nbytes); });
}

// As in the real driver, an address within an allocation gives the handle of its start.
CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    NEEDS_CONTEXT();
    std::lock_guard guard(ranges_lock);
    auto range = containing(address ^ DEVICE_BIT);
    if (range == ranges.end() || range->second.kind != OWN) return CUDA_ERROR_INVALID_VALUE;
    *handle = {};
    memcpy(handle, &range->second.handle, sizeof(Handle));
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle bytes, unsigned flags) {
    MAY_SYNCHRONISE();
    Handle handle;
    memcpy(&handle, &bytes, sizeof handle);
    if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return CUDA_ERROR_INVALID_VALUE;
    if (handle.process == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
    if (handle.device != physical(current_device()) && lacks("peer"))
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    std::lock_guard guard(ranges_lock);
    for (auto &[host, range] : ranges) {
        if (range.handle.process == handle.process && range.handle.serial == handle.serial) {
            range.opens++;
            *address = host | DEVICE_BIT;
            return CUDA_SUCCESS;
        }
    }
    auto path = "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.descriptor);
    int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (descriptor < 0) return CUDA_ERROR_INVALID_HANDLE;
    uint64_t host = map_file(descriptor, handle.nbytes);
    close(descriptor);
    if (!host || header_of(host)->serial != handle.serial) return CUDA_ERROR_INVALID_HANDLE;
    header_of(host)->importers++;
    int ordinal = gpu_count() - 1;  // Of a hidden GPU it is -1.
    while (ordinal >= 0 && physical(ordinal) != handle.device) ordinal--;
    ranges[host] = {IMPORTED, handle.nbytes, ordinal, handle};
    *address = host | DEVICE_BIT;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    MAY_SYNCHRONISE();
    std::lock_guard guard(ranges_lock);
    auto range = starting_at(address ^ DEVICE_BIT, IMPORTED);
    if (range == ranges.end()) return CUDA_ERROR_INVALID_VALUE;
    if (--range->second.opens) return CUDA_SUCCESS;
    header_of(range->first)->importers--;
    munmap(header_of(range->first), HEADER + range->second.nbytes);
    remove(range);
    return CUDA_SUCCESS;
}
