// Reduces between any two normal forms. Updates are atomic unless `Single.atomic` is 0.

enum Op { SUM, MIN, MAX, PROD, BIT_AND, BIT_OR, BIT_XOR, DIVIDE };
enum Type { BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64, C64, C128, TIMEDELTA };

const u64 NOT_A_TIME = 1ull << 63;

template <typename To, typename From>
__device__ __forceinline__ To same_bits(From value) {
    To result;
    memcpy(&result, &value, sizeof result);
    return result;
}

// As in NumPy, a NaN on either side wins a minimum or a maximum.
template <typename T>
__device__ __forceinline__ T apply(i64 op, T held, T arriving) {
    if (op == SUM) return held + arriving;
    if (op == PROD) return held * arriving;
    if (op == DIVIDE) return held / arriving;
    if (held != held) return held;
    return (op == MIN ? held <= arriving : held >= arriving) ? held : arriving;
}

__device__ __forceinline__ float widen_brain(u64 bits) {
    return same_bits<float>((unsigned)bits << 16);
}

__device__ __forceinline__ u64 narrow_to_brain(float value) {
    unsigned bits = same_bits<unsigned>(value);
    if (value != value) return 0x7fc0;
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // To nearest, ties to even.
}

template <typename Real>
struct Complex {
    Real real, imag;
};

// The products are rounded before they are added, as on the host.
template <typename Real>
__device__ __forceinline__ Complex<Real> multiply(Complex<Real> a, Complex<Real> b) {
    return {rounded_product(a.real, b.real) - rounded_product(a.imag, b.imag),
            rounded_product(a.real, b.imag) + rounded_product(a.imag, b.real)};
}

// Elements travel in the low bytes of 64-bit words. The result's other bytes mean nothing.
__device__ __forceinline__ u64 combine(i64 op, i64 type, u64 held, u64 arriving) {
    if (op == BIT_XOR) return held ^ arriving;
    if (type == BOOL)
        return op == MIN || op == PROD || op == BIT_AND ? held && arriving : held || arriving;
    if (op == BIT_AND) return held & arriving;
    if (op == BIT_OR) return held | arriving;
    switch (type) {
        case F16: return narrow_to_half(apply(op, widen_half(held), widen_half(arriving)));
        case BF16: return narrow_to_brain(apply(op, widen_brain(held), widen_brain(arriving)));
        case F32:
            return same_bits<unsigned>(
                apply(op, same_bits<float>((unsigned)held), same_bits<float>((unsigned)arriving)));
        case F64:
            return same_bits<u64>(apply(op, same_bits<double>(held), same_bits<double>(arriving)));
        case C64:
            return same_bits<u64>(
                multiply(same_bits<Complex<float>>(held), same_bits<Complex<float>>(arriving)));
        case TIMEDELTA:
            if (held == NOT_A_TIME || arriving == NOT_A_TIME) return NOT_A_TIME;
            type = I64;
    }
    if (op == SUM || op == PROD || type >= U8) return apply(op, held, arriving);
    int unused = 64 - (8 << (type - I8));
    return apply(op, (i64)(held << unused) >> unused, (i64)(arriving << unused) >> unused);
}

// An element narrower than Word is updated within it. Its neighbours keep what they hold.
template <typename Word>
__device__ __forceinline__ void update_element(const Single &single, u64 address, u64 arriving) {
    Word *word = at<Word>(address & ~(u64)(sizeof(Word) - 1));
    int shift = 8 * (address % sizeof(Word));
    Word mask = (Word)(~0ull >> (64 - 8 * single.transfer.width)) << shift;
    Word seen = *(volatile Word *)word, assumed;
    do {
        assumed = seen;
        Word result = combine(single.op, single.type, (assumed & mask) >> shift, arriving);
        seen = atomicCAS_system(word, assumed, (assumed & ~mask) | (result << shift & mask));
    } while (seen != assumed);
}

// A source need not be aligned.
__device__ __forceinline__ u64 load_element(u64 address, i64 width) {
    if (width == 8 && address % 8 == 0) return *at<u64>(address);
    if (width == 4 && address % 4 == 0) return *at<unsigned>(address);
    u64 value = 0;
    for (int byte = 0; byte < width; byte++)
        value |= (u64)*at<unsigned char>(address + byte) << 8 * byte;
    return value;
}

template <typename Word>
__device__ __forceinline__ void update_plainly(const Single &single, u64 address, u64 arriving) {
    *at<Word>(address) = combine(single.op, single.type, *at<Word>(address), arriving);
}

// No atomic is wide enough for this.
__device__ __forceinline__ void multiply_complex128(u64 target, u64 source) {
    Complex<double> arriving = {
        same_bits<double>(load_element(source, 8)), same_bits<double>(load_element(source + 8, 8))};
    *at<Complex<double>>(target) = multiply(*at<Complex<double>>(target), arriving);
}

extern "C" __global__ void __launch_bounds__(THREADS)
rmacore_reduce(const __grid_constant__ Single single) {
    if (block_skips(single.status)) return;
    const Transfer &transfer = single.transfer;
    Walker from(transfer.source, single.source_code), to(transfer.target, single.target_code);
    i64 width = transfer.width, type = single.type, threads = (i64)gridDim.x * blockDim.x;
    bool sum = single.op == SUM;
    i64 first = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    for (i64 unit = first; unit < transfer.units; unit += threads) {
        u64 source = from[unit * width], address = to[unit * width];
        if (type == C128) {
            multiply_complex128(address, source);
            continue;
        }
        u64 arriving = load_element(source, width);
        if (!single.atomic) {
            if (width == 8) update_plainly<u64>(single, address, arriving);
            else if (width == 4) update_plainly<unsigned>(single, address, arriving);
            else if (width == 2) update_plainly<unsigned short>(single, address, arriving);
            else update_plainly<unsigned char>(single, address, arriving);
            continue;
        }
        // The hardware's own float32 sum is left out: it flushes subnormal numbers to zero.
        if (sum && type == F64) atomicAdd_system(at<double>(address), same_bits<double>(arriving));
        else if (sum && (type == I64 || type == U64)) atomicAdd_system(at<u64>(address), arriving);
        else if (sum && (type == I32 || type == U32))
            atomicAdd_system(at<unsigned>(address), (unsigned)arriving);
        else if (width == 8) update_element<u64>(single, address, arriving);
        else update_element<unsigned>(single, address, arriving);
    }
}
