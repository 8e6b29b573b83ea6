// Multiply activations by quantized matrices, on the caller's TBB threads.
#pragma once

#include <vector>

#include "matrix.h"
#include "vector/kernel.h"

namespace ovswap {

struct Product {
    Matrix matrix;
    float* output;  // [tokens, rows]
};

// The matrices have the same width, group size and bits, so the input is rounded once for all.
void multiply(const VectorKernel& kernel, const float* input, size_t tokens,
              const std::vector<Product>& products);

}  // namespace ovswap
