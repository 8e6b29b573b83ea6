// What the vector kernels compute, written plainly.
#pragma once

#include "matrix.h"

namespace ovswap {

void dequantize_row(const Matrix& matrix, size_t row, float* weights);

// output[tokens, rows] = input[tokens, width], rounded to 8 bits, times the transposed matrix.
void multiply_plainly(const Matrix& matrix, const float* input, size_t tokens, float* output);

}  // namespace ovswap
