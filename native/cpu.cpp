#include "cpu.h"

#ifdef _MSC_VER
#include <immintrin.h>
#include <intrin.h>
#else
#include <cpuid.h>
#endif

namespace ovswap {
namespace {

struct Registers {
    uint32_t eax, ebx, ecx, edx;
};

#ifdef _MSC_VER

Registers cpuid(int leaf, int subleaf) {
    int values[4];
    __cpuidex(values, leaf, subleaf);
    Registers registers;
    std::memcpy(&registers, values, sizeof registers);
    return registers;
}

uint32_t states_saved_by_system() { return static_cast<uint32_t>(_xgetbv(0)); }

#else

Registers cpuid(int leaf, int subleaf) {
    Registers registers;
    __cpuid_count(leaf, subleaf, registers.eax, registers.ebx, registers.ecx, registers.edx);
    return registers;
}

uint32_t states_saved_by_system() {
    uint32_t low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

#endif

bool has_all(uint32_t flags, uint32_t wanted) { return (flags & wanted) == wanted; }

constexpr uint32_t kFma = 1u << 12, kXgetbv = 1u << 27, kAvx = 1u << 28, kF16c = 1u << 29;
constexpr uint32_t kAvx2 = 1u << 5, kAvxVnni = 1u << 4, kAvx512Vnni = 1u << 11;
// F, DQ, CD, BW and VL, all of which MSVC's /arch:AVX512 may use.
constexpr uint32_t kAvx512 = 1u << 16 | 1u << 17 | 1u << 28 | 1u << 30 | 1u << 31;
constexpr uint32_t kAvxStates = 0x06, kAvx512States = 0xe6;

}  // namespace

std::vector<const VectorKernel*> usable_kernels() {
    if (cpuid(0, 0).eax < 7 || !has_all(cpuid(1, 0).ecx, kFma | kXgetbv | kAvx | kF16c)) return {};
    const Registers features = cpuid(7, 0);
    const uint32_t states = states_saved_by_system();
    if (!has_all(features.ebx, kAvx2) || !has_all(states, kAvxStates)) return {};
    const bool has_avx512 = has_all(features.ebx, kAvx512) && has_all(states, kAvx512States);
    std::vector<const VectorKernel*> kernels;
    if (has_avx512 && has_all(features.ecx, kAvx512Vnni)) kernels.push_back(&avx512_vnni);
    if (features.eax >= 1 && has_all(cpuid(7, 1).eax, kAvxVnni)) kernels.push_back(&avx_vnni);
    if (has_avx512) kernels.push_back(&avx512);
    kernels.push_back(&avx2);
    return kernels;
}

}  // namespace ovswap
