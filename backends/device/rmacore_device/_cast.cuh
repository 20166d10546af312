// Casts between any two normal forms, by the methods and tables of rmacore/_memory/casts.py.

enum Method {
    LOOKUP, SINGLE_TO_BFLOAT, SINGLE_TO_HALF, SINGLE_TO_DOUBLE, BFLOAT_TO_SINGLE, DOUBLE_TO_SINGLE
};
enum FirstRounding { NO_ROUNDING, TO_NEAREST, TO_ODD };

// Each side's start counts its own bytes.
struct Cast {
    Single single;
    i64 method, first, source_size, target_size;
    u64 table;
};

const unsigned SINGLE_SIGN = 0x80000000, SINGLE_INFINITY = 0x7f800000, SINGLE_QUIET = 0x400000;

__device__ __forceinline__ bool is_nan(unsigned single) {
    return (single & ~SINGLE_SIGN) > SINGLE_INFINITY;
}

// The GPU's own conversions lose a NaN's sign and payload, which the host's keep.
__device__ __forceinline__ unsigned double_to_single(u64 bits, bool to_odd) {
    double value = same_bits<double>(bits);
    if (value != value) {
        unsigned top = (bits >> 32 & SINGLE_SIGN) | (bits >> 29 & ~SINGLE_SIGN);
        return top | (to_odd ? bits << 35 != 0 : SINGLE_QUIET);
    }
    float nearest = (float)value;
    unsigned single = same_bits<unsigned>(nearest);
    if (!to_odd || nearest == value) return single;
    return (single - (value > 0 ? nearest > value : nearest < value)) | 1;
}

__device__ __forceinline__ u64 converted(const Cast &cast, u64 given) {
    i64 size = cast.first ? 4 : cast.source_size;
    if (cast.first) given = double_to_single(given, cast.first == TO_ODD);
    float single = same_bits<float>((unsigned)given);
    u64 sign = given >> 31, payload = given >> 13 & 0x3ff;
    switch (cast.method) {
        case SINGLE_TO_BFLOAT: return narrow_to_brain(single) | sign << 15;
        case SINGLE_TO_HALF:
            return is_nan(given) ? sign << 15 | 0x7c00 | payload | !payload : narrow_to_half(single);
        case SINGLE_TO_DOUBLE:
            if (is_nan(given)) return sign << 63 | 0xfffull << 51 | given << 29;
            return same_bits<u64>((double)single);
        case BFLOAT_TO_SINGLE: return given << 16;
        case DOUBLE_TO_SINGLE: return double_to_single(given, false);
    }
    int dropped = size == 8 ? 46 : size == 4 ? 16 : 0;
    u64 index = given >> dropped | ((given & ((1ull << dropped) - 1)) != 0);
    return load_element(cast.table + index * cast.target_size, cast.target_size);
}

// A target need not be aligned.
__device__ __forceinline__ void store_element(u64 address, i64 width, u64 value) {
    if (width == 8 && address % 8 == 0) *at<u64>(address) = value;
    else if (width == 4 && address % 4 == 0) *at<unsigned>(address) = value;
    else if (width == 2 && address % 2 == 0) *at<unsigned short>(address) = value;
    else
        for (int byte = 0; byte < width; byte++) *at<unsigned char>(address + byte) = value >> 8 * byte;
}

extern "C" __global__ void __launch_bounds__(THREADS)
rmacore_cast(const __grid_constant__ Cast cast) {
    const Single &single = cast.single;
    if (block_skips(single.status)) return;
    const Transfer &transfer = single.transfer;
    Walker from(transfer.source, single.source_code), to(transfer.target, single.target_code);
    i64 first = (i64)blockIdx.x * blockDim.x + threadIdx.x, threads = (i64)gridDim.x * blockDim.x;
    for (i64 unit = first; unit < transfer.units; unit += threads) {
        u64 given = load_element(from[unit * cast.source_size], cast.source_size);
        store_element(to[unit * cast.target_size], cast.target_size, converted(cast, given));
    }
}
