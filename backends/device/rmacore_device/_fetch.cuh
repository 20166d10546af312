// Updates many integers atomically, and keeps their old values. _transfers.py fills in the structure.

// Elements that name the same integer form a chain, which one thread follows in order.
struct Fetch {
    u64 status;
    i64 change, width, chains;
    u64 values;    // The operands, which become the old values.
    u64 expected;  // For a compare-and-swap.
    // 0 if each element is a chain. Otherwise the first element of each chain, and then for each
    // element the next one, or -1.
    u64 links;
    Side target;
    i64 target_code[INLINE_WORDS];
};

template <typename Word>
__device__ __forceinline__ void follow_chain(const Fetch &fetch, i64 chain) {
    const i64 *code = fetch.target.code ? at<i64>(fetch.target.code) : fetch.target_code;
    i64 element = fetch.links ? *at<i64>(fetch.links + 8 * chain) : chain;
    u64 address =
        fetch.target.address + locate(code, fetch.target.start + element * sizeof(Word)).offset;
    while (element >= 0) {
        Word *value = at<Word>(fetch.values + element * sizeof(Word));
        Word expected =
            fetch.change == CAS ? *at<Word>(fetch.expected + element * sizeof(Word)) : 0;
        *value = change_word<Word>(address, fetch.change, *value, expected);
        element = fetch.links ? *at<i64>(fetch.links + 8 * (fetch.chains + element)) : -1;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
rmacore_fetch(const __grid_constant__ Fetch fetch) {
    if (block_skips(fetch.status)) return;
    __threadfence_system();
    i64 threads = (i64)gridDim.x * blockDim.x;
    for (i64 chain = (i64)blockIdx.x * blockDim.x + threadIdx.x; chain < fetch.chains;
         chain += threads) {
        if (fetch.width == 8) follow_chain<u64>(fetch, chain);
        else follow_chain<unsigned>(fetch, chain);
    }
}
