// The few operations that differ between instruction sets. The build defines VECTOR_BITS and VNNI.
#pragma once

#if defined(__GNUC__) && !defined(__clang__)
// GCC 12 warns of the vectors that its own header leaves undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <immintrin.h>
#endif

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef _MSC_VER
#define INLINE __forceinline
#define NOINLINE __declspec(noinline)
#define UNROLLED_FOR for
#else
#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLLED_FOR _Pragma("GCC unroll 32") for
#endif

namespace ovswap {
namespace {

constexpr size_t kLanes = VECTOR_BITS / 32;
constexpr size_t kCacheLine = 64;

INLINE size_t least(size_t a, size_t b) { return a < b ? a : b; }

// A prefetch cannot fault, so it may reach past the file's end. It fills only the second-level
// cache: on Zen 4, fetching from memory into the first makes a step half as long again.
INLINE void prefetch_bytes(const uint8_t* bytes, size_t offset, size_t size) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(bytes) + offset;
    UNROLLED_FOR (size_t at = 0; at < size; at += kCacheLine)
        _mm_prefetch(reinterpret_cast<const char*>(start + at), _MM_HINT_T1);
}

INLINE void prefetch_line_into_first_level(const uint8_t* bytes, size_t offset) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(bytes) + offset;
    _mm_prefetch(reinterpret_cast<const char*>(address), _MM_HINT_T0);
}

INLINE __m128i load_16_bytes(const void* at) {
    return _mm_loadu_si128(static_cast<const __m128i*>(at));
}
INLINE __m256i load_32_bytes(const void* at) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(at));
}

#if VECTOR_BITS == 512

#define MM(name) _mm512_##name
using Ints = __m512i;
using Floats = __m512;

INLINE Ints zeros() { return _mm512_setzero_si512(); }
INLINE Ints load(const void* at) { return _mm512_loadu_si512(at); }
INLINE Ints masked(Ints bits, Ints mask) { return _mm512_and_si512(bits, mask); }
INLINE Ints flipped(Ints bits, Ints mask) { return _mm512_xor_si512(bits, mask); }
INLINE Ints as_ints(Floats values) { return _mm512_castps_si512(values); }
INLINE Floats as_floats(Ints values) { return _mm512_castsi512_ps(values); }
INLINE Floats widen_halves(const void* at) { return _mm512_cvtph_ps(load_32_bytes(at)); }
INLINE Ints widen_bytes(__m128i bytes) { return _mm512_cvtepu8_epi32(bytes); }

// Transposes the 128-bit parts of `rows[0]`, `rows[4]`, `rows[8]` and `rows[12]`.
INLINE void transpose_parts(Ints* rows) {
    const Ints a = _mm512_shuffle_i32x4(rows[0], rows[4], 0x44);
    const Ints b = _mm512_shuffle_i32x4(rows[0], rows[4], 0xee);
    const Ints c = _mm512_shuffle_i32x4(rows[8], rows[12], 0x44);
    const Ints d = _mm512_shuffle_i32x4(rows[8], rows[12], 0xee);
    rows[0] = _mm512_shuffle_i32x4(a, c, 0x88), rows[4] = _mm512_shuffle_i32x4(a, c, 0xdd);
    rows[8] = _mm512_shuffle_i32x4(b, d, 0x88), rows[12] = _mm512_shuffle_i32x4(b, d, 0xdd);
}

#else

#define MM(name) _mm256_##name
using Ints = __m256i;
using Floats = __m256;

INLINE Ints zeros() { return _mm256_setzero_si256(); }
INLINE Ints load(const void* at) { return load_32_bytes(at); }
INLINE Ints masked(Ints bits, Ints mask) { return _mm256_and_si256(bits, mask); }
INLINE Ints flipped(Ints bits, Ints mask) { return _mm256_xor_si256(bits, mask); }
INLINE Ints as_ints(Floats values) { return _mm256_castps_si256(values); }
INLINE Floats as_floats(Ints values) { return _mm256_castsi256_ps(values); }
INLINE Floats widen_halves(const void* at) { return _mm256_cvtph_ps(load_16_bytes(at)); }
INLINE Ints widen_bytes(__m128i bytes) { return _mm256_cvtepu8_epi32(bytes); }

// Transposes the 128-bit parts of `rows[0]` and `rows[4]`.
INLINE void transpose_parts(Ints* rows) {
    const Ints low = _mm256_permute2x128_si256(rows[0], rows[4], 0x20);
    rows[4] = _mm256_permute2x128_si256(rows[0], rows[4], 0x31), rows[0] = low;
}

#endif

// Adds four products of an unsigned and a signed byte to each lane's sum. Without VNNI, the sum is
// kept in two 16-bit halves, which have room for a block's products with 4-bit codes.
INLINE Ints add_products(Ints sums, Ints codes, Ints activations) {
#if !VNNI
    sums = MM(add_epi16)(sums, MM(maddubs_epi16)(codes, activations));
#if defined(__GNUC__) && (VECTOR_BITS == 256 || defined(__AVX512BW__))
    // Add it now. GCC would make all of a block's products first, and spill them to the stack.
    __asm__("" : "+v"(sums));
#endif
    return sums;
#elif VECTOR_BITS == 512
    return _mm512_dpbusd_epi32(sums, codes, activations);
#else
    return _mm256_dpbusd_avx_epi32(sums, codes, activations);
#endif
}

// What `add_products` gave, as 32-bit sums. Plane 1 is that of the high halves of 8-bit codes.
INLINE Ints widened(Ints sums, size_t plane) {
    return VNNI ? sums : MM(madd_epi16)(sums, MM(set1_epi16)(plane ? 16 : 1));
}

INLINE Ints broadcast_4_bytes(const void* at) {
    int32_t bytes;
    std::memcpy(&bytes, at, sizeof bytes);
    return MM(set1_epi32)(bytes);
}

// Transposes a square of 32-bit lanes.
INLINE void transpose(Ints (&rows)[kLanes]) {
    UNROLLED_FOR (size_t at = 0; at < kLanes; at += 4) {
        Ints* four = rows + at;
        const Ints a = MM(unpacklo_epi32)(four[0], four[1]);
        const Ints b = MM(unpackhi_epi32)(four[0], four[1]);
        const Ints c = MM(unpacklo_epi32)(four[2], four[3]);
        const Ints d = MM(unpackhi_epi32)(four[2], four[3]);
        four[0] = MM(unpacklo_epi64)(a, c), four[1] = MM(unpackhi_epi64)(a, c);
        four[2] = MM(unpacklo_epi64)(b, d), four[3] = MM(unpackhi_epi64)(b, d);
    }
    UNROLLED_FOR (size_t at = 0; at < 4; at++) transpose_parts(rows + at);
}

}  // namespace
}  // namespace ovswap
