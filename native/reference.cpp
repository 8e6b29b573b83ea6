#include "reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace ovswap {
namespace {

void round_block(const float* values, size_t length, double* rounded) {
    float largest = 1e-30f;
    for (size_t at = 0; at < length; at++) largest = std::max(largest, std::abs(values[at]));
    const float factor = 127 / largest, scale = largest / 127;
    for (size_t at = 0; at < length; at++) {
        rounded[at] = double{std::nearbyint(values[at] * factor)} * scale;
    }
}

}  // namespace

void dequantize_row(const Matrix& matrix, size_t row, float* weights) {
    const Table& zero_points = matrix.zero_points;
    for (size_t first = 0; first < matrix.width; first += matrix.group) {
        const size_t start = row * matrix.width + first, group = start / matrix.group;
        const float zero = zero_points.count ? value_at(zero_points, group % zero_points.count) : 0;
        const float scale = value_at(matrix.scales, group);
        for (size_t at = 0; at < matrix.group; at++) {
            weights[first + at] = (value_at(matrix.codes, start + at) - zero) * scale;
        }
    }
}

void multiply_plainly(const Matrix& matrix, const float* input, size_t tokens, float* output) {
    const size_t width = matrix.width, group = matrix.group, block = block_length(matrix);
    std::vector<double> rounded(tokens * width);
    for (size_t first = 0; first < rounded.size(); first += group) {
        for (size_t at = 0; at < group; at += block) {
            round_block(input + first + at, std::min(block, group - at), &rounded[first + at]);
        }
    }
    std::vector<float> weights(width);
    for (size_t row = 0; row < matrix.rows; row++) {
        dequantize_row(matrix, row, weights.data());
        for (size_t token = 0; token < tokens; token++) {
            const double* values = &rounded[token * width];
            const double sum = std::inner_product(values, values + width, weights.begin(), 0.0);
            output[token * matrix.rows + row] = static_cast<float>(sum);
        }
    }
}

}  // namespace ovswap
