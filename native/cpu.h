// Which builds of the vector kernel this CPU can run.
#pragma once

#include <vector>

#include "vector/kernel.h"

namespace ovswap {

// The fastest first. None without AVX2.
std::vector<const VectorKernel*> usable_kernels();

}  // namespace ovswap
