/* memcpy moves a long run with the processor's string instruction. AMD's is no faster than a loop,
 * and 10 to 20 times slower if the target lies a few bytes further into its page than the source,
 * as two arrays from malloc often do. */
#include "long_runs.h"

#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>

#define VECTOR 32
#define PREFETCH_BYTES 2048
/* glibc has a vector loop of its own for runs this short. */
#define MEMCPY_LOOPS_UP_TO 2048

bool string_move_crawls(uintptr_t target, uintptr_t source)
{
    uintptr_t further = (target - source) % PAGE;
    return further && further < VECTOR && __builtin_cpu_is("amd");
}

__attribute__((target("avx2"))) static inline void move_two_vectors(char *target, const char *source)
{
    __m256i first = _mm256_loadu_si256((const __m256i *)source);
    __m256i second = _mm256_loadu_si256((const __m256i *)(source + VECTOR));
    _mm256_storeu_si256((__m256i *)target, first);
    _mm256_storeu_si256((__m256i *)(target + VECTOR), second);
}

/* The first and the last move overlap the others, which each fill one line of the target. */
__attribute__((target("avx2"))) static void copy_by_vectors(char *target, const char *source,
                                                            int64_t length)
{
    const int64_t line = 2 * VECTOR;
    move_two_vectors(target, source);
    int64_t done = line - (int64_t)((uintptr_t)target % line);
    for (; done + PREFETCH_BYTES < length; done += line) {
        __builtin_prefetch(source + done + PREFETCH_BYTES);
        move_two_vectors(target + done, source + done);
    }
    for (; done + line < length; done += line)
        move_two_vectors(target + done, source + done);
    move_two_vectors(target + length - line, source + length - line);
}

void copy_long_run(char *target, const char *source, int64_t length)
{
    if (length > MEMCPY_LOOPS_UP_TO && __builtin_cpu_is("amd") && __builtin_cpu_supports("avx2"))
        copy_by_vectors(target, source, length);
    else
        memcpy(target, source, (size_t)length);
}
#else
bool string_move_crawls(uintptr_t target, uintptr_t source)
{
    (void)target, (void)source;
    return false;
}

void copy_long_run(char *target, const char *source, int64_t length)
{
    memcpy(target, source, (size_t)length);
}
#endif
