// All that the kernels need of the GPU beyond plain CUDA C++. It includes no header, so that NVRTC
// needs no toolkit.

typedef unsigned long long u64;
typedef long long i64;

// Every access to memory goes through this.
template <typename T>
__device__ __forceinline__ T *at(u64 address) {
    return reinterpret_cast<T *>(address);
}

__device__ __forceinline__ u64 load_relaxed(const u64 *word) {
    u64 value;
    asm volatile("ld.relaxed.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

__device__ __forceinline__ void store_release(u64 *word, u64 value) {
    asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

// Whether the word is set, with one load for the whole block: the word lies across the bus.
__device__ __forceinline__ bool block_sees(const u64 *word) {
    return __syncthreads_or(threadIdx.x == 0 && load_relaxed(word) != 0);
}

__device__ __forceinline__ u64 nanoseconds_now() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

__device__ __forceinline__ float widen_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ __forceinline__ unsigned short narrow_to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// A product that is never fused with a following addition.
__device__ __forceinline__ float rounded_product(float a, float b) { return __fmul_rn(a, b); }
__device__ __forceinline__ double rounded_product(double a, double b) { return __dmul_rn(a, b); }
