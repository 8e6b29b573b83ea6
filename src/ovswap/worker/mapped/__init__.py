"""Multiply by quantized weights where they lie in the model's file, with the kernels in native/."""
