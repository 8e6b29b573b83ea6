// Stands in for the compiler's header, so that every kernel runs on a CPU that has only AVX2.
#pragma once

#pragma GCC system_header
#define SIMDE_ENABLE_NATIVE_ALIASES
#include_next <immintrin.h>
#include <simde/x86/avx512.h>

#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

// Debian's SIMDe misspells this alias, and lacks what follows.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define FROM_HALVES(type, name, parameter, low, high)    \
    static inline type emulated_##name(parameter value) { \
        const decltype(low) halves[2] = {low, high};     \
        type whole;                                      \
        __builtin_memcpy(&whole, halves, sizeof whole);  \
        return whole;                                    \
    }
FROM_HALVES(simde__m512, cvtph_ps, __m256i, _mm256_cvtph_ps(_mm256_extracti128_si256(value, 0)),
            _mm256_cvtph_ps(_mm256_extracti128_si256(value, 1)))
FROM_HALVES(simde__m512i, cvtepu8_epi32, __m128i, _mm256_cvtepu8_epi32(value),
            _mm256_cvtepu8_epi32(_mm_srli_si128(value, 8)))
FROM_HALVES(simde__m512, cvtepi32_ps, simde__m512i,
            _mm256_cvtepi32_ps(simde_mm512_extracti64x4_epi64(value, 0)),
            _mm256_cvtepi32_ps(simde_mm512_extracti64x4_epi64(value, 1)))
#undef _mm512_cvtph_ps
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepi32_ps
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_cvtepu8_epi32 emulated_cvtepu8_epi32
#define _mm512_cvtepi32_ps emulated_cvtepi32_ps
