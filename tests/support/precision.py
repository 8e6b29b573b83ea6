"""OpenVINO properties for comparing with a reference. The default precision differs by CPU."""

IN_F32 = {"INFERENCE_PRECISION_HINT": "f32"}
UNROUNDED = {**IN_F32, "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
"""Activations are not quantized either."""
EXACT = {**UNROUNDED, "KV_CACHE_PRECISION": "f32"}
"""Nor is the KV cache. Random weights have near ties, which any rounding may decide differently."""
