// Copies between any two normal forms. _transfers.py fills in the structures.

const int THREADS = 256;
// Each thread has this many loads in flight before it stores, which hides the memory's latency.
const int DEPTH = 4;
const int TILE = THREADS * DEPTH;
const int INLINE_WORDS = 48;

enum Node { RUN, STRIDE, OFFSETS, RUNS, PARTS };

struct Side {
    u64 address;
    u64 code;  // Where Form.code is; 0 if it came among the kernel's arguments.
    i64 start;
};

// `units` pieces of `width` bytes. On either side, each is aligned and lies within one run.
struct Transfer {
    Side source, target;
    i64 units, width;
    i64 first_tile;
};

struct Single {
    u64 status;
    i64 op, type, atomic;  // Of a reduction.
    Transfer transfer;
    i64 source_code[INLINE_WORDS], target_code[INLINE_WORDS];
};

struct Batch {
    u64 status;
    u64 transfers;
    i64 count, tiles;
};

struct alignas(16) Wide {
    u64 low, high;
};

// The first of `count` ascending ends that lies past `position`.
__device__ __forceinline__ i64 first_past(const i64 *ends, i64 count, i64 position) {
    i64 low = 0, high = count - 1;
    while (low < high) {
        i64 middle = (low + high) / 2;
        if (ends[middle] > position) high = middle;
        else low = middle + 1;
    }
    return low;
}

// Which repeat of `inner` holds the byte `within`, which becomes its place in that repeat.
__device__ __forceinline__ i64 turn_of(const i64 *inner, i64 &within) {
    i64 turn = (u64)within / (u64)inner[1];
    within -= turn * inner[1];
    return turn;
}

struct Place {
    i64 offset;
    i64 left;  // The bytes from there to the end of the run.
};

// Where a byte of a form's sequence is. Inlined, it would make compiling five times as slow.
__device__ __noinline__ Place locate(const i64 *code, i64 within) {
    i64 offset = code[0];
    const i64 *node = code + 1;
    for (;;) {
        // Strides alone never leave this loop until they reach their run.
        for (; node[0] == STRIDE; node += 4) offset += node[3] * turn_of(node + 4, within);
        if (node[0] == RUN) return {offset + within, node[1] - within};
        i64 count = node[2];
        const i64 *offsets = node + 3, *after = offsets + count;
        if (node[0] == OFFSETS) {
            offset += offsets[turn_of(after, within)];
            node = after;
            continue;
        }
        i64 part = first_past(after, count, within), left = after[part] - within;
        offset += offsets[part];
        within -= part ? after[part - 1] : 0;
        if (node[0] == RUNS) return {offset + within, left};
        node += after[count + part];
    }
}

// Finds the addresses of ascending positions in one side of a transfer.
class Walker {
  public:
    __device__ Walker(const Side &side, const i64 *inline_code)
        : side(side), code(side.code ? at<i64>(side.code) : inline_code) {}

    // The form is consulted once a run, so adjacent bytes and long rows cost next to nothing.
    __device__ __forceinline__ u64 operator[](i64 position) {
        if (position >= run_end) {
            Place place = locate(code, side.start + position);
            origin = side.address + place.offset - position;
            run_end = position + place.left;
        }
        return origin + position;
    }

  private:
    const Side &side;
    const i64 *code;
    u64 origin = 0;
    i64 run_end = 0;
};

// Neighbouring threads take neighbouring units, so their accesses coalesce.
template <typename Unit>
__device__ __forceinline__ void copy_units(Walker &from, Walker &to, i64 first, i64 end) {
    Unit values[DEPTH] = {};
#pragma unroll
    for (int turn = 0; turn < DEPTH; turn++) {
        i64 unit = first + turn * THREADS;
        if (unit < end) values[turn] = *at<Unit>(from[unit * sizeof(Unit)]);
    }
#pragma unroll
    for (int turn = 0; turn < DEPTH; turn++) {
        i64 unit = first + turn * THREADS;
        if (unit < end) *at<Unit>(to[unit * sizeof(Unit)]) = values[turn];
    }
}

__device__ __forceinline__ void copy_tile(
    const Transfer &transfer, Walker &from, Walker &to, i64 tile) {
    i64 first = tile * TILE + threadIdx.x, end = transfer.units;
    switch (transfer.width) {
        case 16: copy_units<Wide>(from, to, first, end); break;
        case 8: copy_units<u64>(from, to, first, end); break;
        case 4: copy_units<unsigned>(from, to, first, end); break;
        case 2: copy_units<unsigned short>(from, to, first, end); break;
        default: copy_units<unsigned char>(from, to, first, end);
    }
}

// A stream's status is set once a wait on it has failed. A status of address 0 cannot be.
__device__ __forceinline__ bool block_skips(u64 status) {
    return status && block_sees(at<u64>(status));
}

extern "C" __global__ void __launch_bounds__(THREADS, 4)
rmacore_copy(const __grid_constant__ Single single) {
    if (block_skips(single.status)) return;
    const Transfer &transfer = single.transfer;
    Walker from(transfer.source, single.source_code), to(transfer.target, single.target_code);
    for (i64 tile = blockIdx.x; tile * TILE < transfer.units; tile += gridDim.x)
        copy_tile(transfer, from, to, tile);
}

// Many transfers in one launch. None writes what another reads or writes.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
rmacore_copy_batch(const __grid_constant__ Batch batch) {
    if (block_skips(batch.status)) return;
    for (i64 tile = blockIdx.x; tile < batch.tiles; tile += gridDim.x) {
        const Transfer *transfers = at<Transfer>(batch.transfers);
        i64 low = 0, high = batch.count - 1;
        while (low < high) {
            i64 middle = (low + high + 1) / 2;
            if (transfers[middle].first_tile <= tile) low = middle;
            else high = middle - 1;
        }
        const Transfer &transfer = transfers[low];
        Walker from(transfer.source, nullptr), to(transfer.target, nullptr);
        copy_tile(transfer, from, to, tile - transfer.first_tile);
    }
}
