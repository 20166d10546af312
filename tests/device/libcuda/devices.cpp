// Devices, contexts, and the table through which cuda.bindings finds every call.

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <sstream>
#include <vector>

#include "standin.h"

using namespace standin;

struct CUctx_st {
    int device;
};

namespace {

std::atomic<bool> initialised;
thread_local CUcontext current;
thread_local std::vector<CUcontext> beneath;

int setting(const char *name, int otherwise) {
    const char *text = getenv(name);
    return text ? atoi(text) : otherwise;
}

const std::vector<int> &visible() {
    static const auto &gpus = *new std::vector<int>([] {
        std::vector<int> found;
        int count = setting("STANDIN_GPUS", 4);
        const char *text = getenv("CUDA_VISIBLE_DEVICES");
        std::istringstream list(text ? text : "");
        for (int gpu; list >> gpu && gpu < count; list.ignore()) found.push_back(gpu);
        for (int gpu = 0; !text && gpu < count; gpu++) found.push_back(gpu);
        return found;
    }());
    return gpus;
}

}  // namespace

std::atomic<CUresult> standin::sticky_error{CUDA_SUCCESS};

int standin::gpu_count() { return visible().size(); }

int standin::physical(int device) { return visible()[device]; }

bool standin::is_idle() { return getenv("STANDIN_IDLE"); }

bool standin::lacks(const char *feature) {
    static const std::string list = getenv("STANDIN_LACKS") ? getenv("STANDIN_LACKS") : "";
    return list.find(feature) != std::string::npos;
}

int standin::current_device() { return current ? current->device : -1; }

CUresult standin::refuse(CUresult error, const std::string &why) {
    fprintf(stderr, "stand-in driver: %s\n", why.c_str());
    return error;
}

#define NEEDS_DEVICE(device)                             \
    if (!initialised) return CUDA_ERROR_NOT_INITIALIZED; \
    if (device < 0 || device >= gpu_count()) return CUDA_ERROR_INVALID_DEVICE

CUresult cuInit(unsigned flags) {
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    initialised = gpu_count() > 0;
    return initialised ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int *version) {
    *version = setting("STANDIN_DRIVER", CUDA_VERSION);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    NEEDS_DEVICE(0);
    *count = gpu_count();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    NEEDS_DEVICE(ordinal);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    NEEDS_DEVICE(device);
    snprintf(name, length, "stand-in driver, not a GPU");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    NEEDS_DEVICE(device);
    *uuid = {};
    uuid->bytes[15] = physical(device) + 1;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *bus, int length, CUdevice device) {
    NEEDS_DEVICE(device);
    snprintf(bus, length, "0000:%02x:00.0", physical(device) + 1);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetByPCIBusId(CUdevice *device, const char *bus) {
    int number;
    if (sscanf(bus, "0000:%x:00.0", &number) != 1) return CUDA_ERROR_INVALID_VALUE;
    for (int ordinal = 0; ordinal < gpu_count(); ordinal++)
        if (physical(ordinal) == number - 1) return cuDeviceGet(device, ordinal);
    return CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    NEEDS_DEVICE(device);
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = setting("STANDIN_MAJOR", 9); break;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = 0; break;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 2; break;
        case CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS: *value = !lacks("memops"); break;
        case CU_DEVICE_ATTRIBUTE_CAN_USE_STREAM_WAIT_VALUE_NOR: *value = !lacks("nor"); break;
        case CU_DEVICE_ATTRIBUTE_CAN_FLUSH_REMOTE_WRITES: *value = !lacks("flush"); break;
        case CU_DEVICE_ATTRIBUTE_MPS_ENABLED:
            if (setting("STANDIN_DRIVER", CUDA_VERSION) < 12030) return CUDA_ERROR_INVALID_VALUE;
            *value = !lacks("mps");
            break;
        case CU_DEVICE_ATTRIBUTE_HOST_NATIVE_ATOMIC_SUPPORTED:
        case CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT:
        case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE: *value = 0; break;
        default: return refuse(CUDA_ERROR_INVALID_VALUE, "an attribute that it does not know");
    }
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
    NEEDS_DEVICE(device);
    NEEDS_DEVICE(peer);
    *can = device != peer && !lacks("peer");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetP2PAttribute(
    int *value, CUdevice_P2PAttribute attribute, CUdevice device, CUdevice peer) {
    NEEDS_DEVICE(device);
    NEEDS_DEVICE(peer);
    if (device == peer) return CUDA_ERROR_INVALID_DEVICE;
    if (attribute != CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED) return CUDA_ERROR_INVALID_VALUE;
    *value = !lacks("atomics");
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    NEEDS_DEVICE(device);
    static CUctx_st primary[64];
    primary[device].device = device;
    *context = &primary[device];
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    current = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    beneath.push_back(current);
    return cuCtxSetCurrent(context);
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    if (!current) return CUDA_ERROR_INVALID_CONTEXT;
    if (context) *context = current;
    current = beneath.empty() ? nullptr : beneath.back();
    if (!beneath.empty()) beneath.pop_back();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = current;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
    MAY_SYNCHRONISE();
    drain_all();
    return sticky_error;
}

// NVRTC calls this on any libcuda that it finds.
CUresult cuGetExportTable(const void **, const CUuuid *) { return CUDA_ERROR_NOT_SUPPORTED; }

// For the substitute of CuPy.
extern "C" int standin_current_device() { return current_device(); }

// The name is as written here; cuda.h then gives the function its version suffix.
#define CALL(name) {#name, (void *)&name}

CUresult cuGetProcAddress(
    const char *symbol, void **function, int, cuuint64_t, CUdriverProcAddressQueryResult *status) {
    static const std::map<std::string, void *> calls = {
        CALL(cuInit), CALL(cuDriverGetVersion), CALL(cuDeviceGetCount), CALL(cuDeviceGet),
        CALL(cuDeviceGetName), CALL(cuDeviceGetUuid), CALL(cuDeviceGetPCIBusId),
        CALL(cuDeviceGetByPCIBusId), CALL(cuDeviceGetAttribute), CALL(cuDeviceCanAccessPeer),
        CALL(cuDeviceGetP2PAttribute), CALL(cuDevicePrimaryCtxRetain), CALL(cuCtxSetCurrent),
        CALL(cuCtxGetCurrent), CALL(cuCtxSynchronize), CALL(cuGetExportTable),
        CALL(cuCtxPushCurrent), CALL(cuCtxPopCurrent), CALL(cuStreamEndCapture),
        CALL(cuMemAlloc), CALL(cuMemFree), CALL(cuMemGetInfo), CALL(cuMemHostAlloc),
        CALL(cuMemHostRegister), CALL(cuMemHostUnregister),
        CALL(cuMemHostGetDevicePointer), CALL(cuPointerGetAttribute), CALL(cuMemsetD8Async),
        CALL(cuMemcpyDtoDAsync), CALL(cuIpcGetMemHandle), CALL(cuIpcOpenMemHandle),
        CALL(cuIpcCloseMemHandle),
        CALL(cuStreamCreate), CALL(cuStreamQuery), CALL(cuStreamSynchronize),
        CALL(cuStreamIsCapturing), CALL(cuStreamBeginCapture), CALL(cuStreamWaitEvent),
        CALL(cuStreamWriteValue64), CALL(cuStreamWaitValue64), CALL(cuStreamBatchMemOp),
        CALL(cuEventCreate), CALL(cuEventRecord), CALL(cuEventQuery), CALL(cuEventSynchronize),
        CALL(cuModuleLoadData), CALL(cuModuleGetFunction), CALL(cuLaunchKernel),
    };
    auto found = calls.find(symbol);
    *function = found == calls.end() ? nullptr : found->second;
    if (status)
        *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
