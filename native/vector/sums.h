// The arithmetic: integer products within a block, and floats from there on.
#pragma once

#include "rows.h"

namespace ovswap {
namespace {

// The sums of one segment, for some tokens and some vectors of rows. They live in registers.
template <size_t Bits, size_t Length, size_t Tokens, size_t Vectors>
class Sums {
public:
    // Without VNNI, products with 8-bit codes would overflow, so their halves are summed apart.
    static constexpr size_t kPlanes = Bits == 8 && !VNNI ? 2 : 1;

    INLINE void begin(const Rows<Bits, Length>* rows, size_t group, const Block* inputs) {
        UNROLLED_FOR(size_t at = 0; at < kCount; at++) {
            const Floats negated_sum = MM(set1_ps)(inputs[at / Vectors * kPanelBlocks].negated_sum);
            sums_[at] = MM(mul_ps)(rows[at % Vectors].zero_points(group), negated_sum);
        }
    }

    // `codes(index, vector)` gives the block's codes for one vector of rows, as `unpacked` does.
    template <class Codes>
    INLINE void add_block(const Codes& codes, const Block* inputs) {
        Ints whole[kCount];
        UNROLLED_FOR(size_t plane = 0; plane < kPlanes; plane++) {
            Ints dots[kCount];
            UNROLLED_FOR(Ints & dot : dots) dot = MM_SI(setzero)();
            UNROLLED_FOR(size_t step = 0; step < Length / 4; step++) {
                UNROLLED_FOR(size_t at = 0; at < kCount; at++) {
                    const Ints four =
                        broadcast_4_bytes(inputs[at / Vectors * kPanelBlocks].codes + 4 * step);
                    dots[at] =
                        add_products(dots[at], codes(step * kPlanes + plane, at % Vectors), four);
                }
            }
            UNROLLED_FOR(size_t at = 0; at < kCount; at++) {
                const Ints dot =
                    VNNI ? dots[at] : MM(madd_epi16)(dots[at], MM(set1_epi16)(plane ? 16 : 1));
                whole[at] = plane ? MM(add_epi32)(whole[at], dot) : dot;
            }
        }
        UNROLLED_FOR(size_t at = 0; at < kCount; at++) {
            const Floats scale = MM(set1_ps)(inputs[at / Vectors * kPanelBlocks].scale);
            sums_[at] = MM(fmadd_ps)(MM(cvtepi32_ps)(whole[at]), scale, sums_[at]);
        }
    }

    INLINE void end(const Rows<Bits, Length>* rows, size_t group, Floats* totals) const {
        UNROLLED_FOR(size_t at = 0; at < kCount; at++) {
            totals[at] = MM(fmadd_ps)(sums_[at], rows[at % Vectors].scales(group), totals[at]);
        }
    }

private:
    static constexpr size_t kCount = Tokens * Vectors;
    Floats sums_[kCount];
};

template <size_t Bits>
constexpr size_t kUnpackedPerVector = Bits == 8 && VNNI ? 1 : 2;

// Codes with a byte each: the low halves of a vector's bytes, and then the high halves.
template <size_t Bits>
INLINE Ints unpacked(const Ints* packed, size_t index) {
    const Ints bytes = packed[index / kUnpackedPerVector<Bits>];
    if (kUnpackedPerVector<Bits> == 1) return bytes;
    return MM_SI (and)(index % 2 ? MM(srli_epi16)(bytes, 4) : bytes, MM(set1_epi8)(15));
}

}  // namespace
}  // namespace ovswap
