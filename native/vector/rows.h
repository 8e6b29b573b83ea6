// Read codes, scales and zero points from the file, never past the end of their tables.
#pragma once

#include "instructions.h"
#include "kernel.h"

namespace ovswap {
namespace {

// A vector's worth of a table's values. Those past its end are zero.
NOINLINE Floats values_one_by_one(const Table& table, size_t first) {
    float values[kLanes] = {};
    for (size_t at = 0; at < kLanes && first + at < table.count; at++) {
        values[at] = value_at(table, first + at);
    }
    return MM(loadu_ps)(values);
}

INLINE Floats widen_4_bit(const uint8_t* bytes, size_t first) {
    const __m128i low = load_16_bytes(bytes + first / 2), high = _mm_srli_epi16(low, 4);
    const __m128i halves =
        first % 2 ? _mm_unpacklo_epi8(high, _mm_srli_si128(low, 1)) : _mm_unpacklo_epi8(low, high);
    return MM(cvtepi32_ps)(widen_bytes(_mm_and_si128(halves, _mm_set1_epi8(15))));
}

// `Count` vectors of a table's values as floats, which begin `stride` values apart.
template <size_t Count>
INLINE void read_values(const Table& table, size_t first, size_t stride, Ints* vectors) {
    const auto read_each = [&](const auto& read) {
        UNROLLED_FOR (size_t at = 0; at < Count; at++) {
            vectors[at] = as_ints(read(first + at * stride));
        }
    };
    const uint8_t* bytes = table.bytes;
    const bool has_room = first + (Count - 1) * stride + 32 <= table.count;  // For the widest load.
    if (has_room && table.type == Type::f16) {
        read_each([&](size_t at) { return widen_halves(bytes + 2 * at); });
    } else if (has_room && table.type == Type::u4) {
        read_each([&](size_t at) { return widen_4_bit(bytes, at); });
    } else if (has_room && table.type == Type::u8) {
        read_each(
            [&](size_t at) { return MM(cvtepi32_ps)(widen_bytes(load_16_bytes(bytes + at))); });
    } else if (has_room && table.type == Type::f32) {
        read_each([&](size_t at) { return as_floats(load(bytes + 4 * at)); });
    } else {
        read_each([&](size_t at) { return values_one_by_one(table, at); });
    }
}

// How far prefetching runs ahead of what would be just in time.
constexpr size_t kLeadBytes = 8192;

template <size_t Bits, size_t Count>
INLINE void make_unsigned(Ints (&codes)[Count], bool is_signed) {
    if (!is_signed) return;
    UNROLLED_FOR (size_t at = 0; at < Count; at++) {
        codes[at] = flipped(codes[at], MM(set1_epi8)(Bits == 4 ? -0x78 : -0x80));
    }
}

// A vector's worth of rows, as the file has them. Its methods give each row a lane of its own.
template <size_t Bits, size_t Length>
class Rows {
public:
    static constexpr size_t kBlockVectors = Length * Bits / 32;
    static constexpr size_t kSquareBlocks = kLanes / kBlockVectors;

    Rows(const Matrix& matrix, const Activations& activations, size_t first)
        : matrix_(matrix),
          activations_(activations),
          first_(first),
          groups_(matrix.width / matrix.group),
          row_bytes_(matrix.width * Bits / 8),
          is_signed_(matrix.codes.type == Type::i4 || matrix.codes.type == Type::i8) {
        const bool is_regular =
            matrix.width * Bits % 8 == 0 && (groups_ == 1 || matrix.group % Length == 0);
        const size_t last_start = (first + kLanes - 1) * row_bytes_, size = byte_size(matrix.codes);
        readable_bytes_ = is_regular && last_start < size ? size - last_start : 0;
    }

    bool is_signed() const { return is_signed_; }

    // Whether so many bytes can be read from the start of each row. What lies past a row's end does
    // no harm, since it meets activations of zero.
    bool can_read(size_t size) const { return size <= readable_bytes_; }

    // The unsigned codes of `kSquareBlocks` blocks, from this one on.
    INLINE void read_square(size_t block, Ints (&square)[kLanes]) const {
        const size_t offset = block * Length * Bits / 8;
        uint8_t copy[kLanes][sizeof(Ints)];
        const uint8_t* codes = copy[0];
        size_t stride = sizeof(Ints);
        if (can_read(offset + sizeof(Ints))) {
            codes = matrix_.codes.bytes + first_ * row_bytes_ + offset, stride = row_bytes_;
        } else {
            copy_square(block, copy);
        }
        UNROLLED_FOR (size_t lane = 0; lane < kLanes; lane++) {
            square[lane] = load(codes + lane * stride);
        }
        UNROLLED_FOR (size_t lane = 0; lane < kLanes; lane++) {
            prefetch_line_into_first_level(codes, lane * stride + 2 * kCacheLine);
        }
        transpose(square);
        make_unsigned<Bits>(square, is_signed_);
    }

    // Called for each block, it fetches the rows that lie `rows` further on, in the file's order.
    INLINE void prefetch(size_t block, size_t rows) const {
        constexpr size_t size = kBlockVectors * sizeof(Ints);
        prefetch_bytes(matrix_.codes.bytes,
                       (first_ + rows) * row_bytes_ + kLeadBytes + block * size, size);
    }

    // Call this for each group in turn. Those of the current panel then stay readable.
    INLINE void decode_up_to(size_t group) {
        if (group >= decoded_groups_) decode_groups();
    }
    INLINE Floats scales(size_t group) const { return scales_[group % kKeptGroups]; }
    INLINE Floats zero_points(size_t group) const { return zero_points_[group % kKeptGroups]; }

private:
    static constexpr size_t kKeptGroups = 32;  // A panel's, and those decoded along with its last.

    // For the end of the matrix, and for layouts whose blocks do not begin at regular places.
    NOINLINE void copy_square(size_t first_block, uint8_t (*copy)[sizeof(Ints)]) const {
        std::memset(copy, 0, kLanes * sizeof(Ints));
        for (size_t at = 0; at < kSquareBlocks && first_block + at < activations_.row_blocks;
             at++) {
            const size_t group = (first_block + at) / activations_.group_blocks;
            const size_t place = (first_block + at) % activations_.group_blocks * Length;
            const size_t count = least(Length, matrix_.group - place);
            for (size_t lane = 0; lane < kLanes && first_ + lane < matrix_.rows; lane++) {
                const size_t first =
                    (first_ + lane) * matrix_.width + group * matrix_.group + place;
                uint8_t* target = copy[lane] + at * Length * Bits / 8;
                if (first * Bits % 8 == 0) {
                    std::memcpy(target, matrix_.codes.bytes + first * Bits / 8,
                                (count * Bits + 7) / 8);
                    continue;
                }
                for (size_t code = 0; code < count; code++) {
                    target[code / 2] |=
                        static_cast<uint8_t>(raw_at(matrix_.codes, first + code) << code % 2 * 4);
                }
            }
        }
    }

    void decode_groups() {
        // A signed code is made unsigned, and its zero point moves with it.
        const float offset = is_signed_ ? static_cast<float>(1 << (Bits - 1)) : 0;
        const Table& zero_points = matrix_.zero_points;
        decode(matrix_.scales, 0, scales_);
        if (zero_points.count == matrix_.scales.count) {
            decode(zero_points, offset, zero_points_);
        } else if (decoded_groups_ == 0) {
            const Floats shared =
                MM(set1_ps)(offset + (zero_points.count ? value_at(zero_points, 0) : 0));
            for (size_t at = 0; at < least(kKeptGroups, groups_); at++) zero_points_[at] = shared;
        }
        decoded_groups_ += kLanes;
    }

    INLINE void decode(const Table& table, float offset, Floats* target) const {
        const size_t first = first_ * groups_ + decoded_groups_, bits = bits_of(table.type);
        const size_t ahead = (first_ + 3 * kLanes) * groups_ + decoded_groups_ * kLanes;
        prefetch_bytes(table.bytes, ahead * bits / 8, least(kLanes, groups_) * kLanes * bits / 8);
        const Floats offsets = MM(set1_ps)(offset);
        Ints square[kLanes];
        if (groups_ == 1) {
            read_values<1>(table, first, 0, square);
            target[0] = MM(add_ps)(as_floats(square[0]), offsets);
            return;
        }
        read_values<kLanes>(table, first, groups_, square);
        transpose(square);
        target += decoded_groups_ % kKeptGroups;
        UNROLLED_FOR (size_t at = 0; at < kLanes; at++) {
            target[at] = MM(add_ps)(as_floats(square[at]), offsets);
        }
    }

    Floats scales_[kKeptGroups], zero_points_[kKeptGroups];
    const Matrix& matrix_;
    const Activations& activations_;
    const size_t first_, groups_, row_bytes_;
    const bool is_signed_;
    size_t readable_bytes_;  // From the start of the last row.
    size_t decoded_groups_ = 0;
};

}  // namespace
}  // namespace ovswap
