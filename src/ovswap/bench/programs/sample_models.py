"""python -m ovswap.bench.programs.sample_models resnet18 FOLDER | small FOLDER COUNT

The benchmark's tensor models, built from OpenVINO's own operations so that they need no torch.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

_RESNET = "timm/resnet18.a1_in1k"
_EPSILON = 1e-5


def resnet18() -> ov.Model:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights = load_file(hf_hub_download(_RESNET, "model.safetensors"))

    def convolve(x: Any, convolution: str, norm: str, stride: int) -> Any:
        kernel = weights[f"{convolution}.weight"]
        padding = [kernel.shape[-1] // 2] * 2
        x = ops.convolution(x, kernel, [stride] * 2, padding, padding, [1, 1])
        names = ("weight", "bias", "running_mean", "running_var")
        return ops.batch_norm_inference(x, *(weights[f"{norm}.{n}"] for n in names), _EPSILON)

    image = ops.parameter([1, 3, 224, 224], np.float32, name="image")
    x = ops.relu(convolve(image, "conv1", "bn1", 2))
    x = ops.max_pool(x, [2, 2], [1, 1], [1, 1], [1, 1], [3, 3]).output(0)
    for block in (f"layer{layer}.{number}" for layer in range(1, 5) for number in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = ops.relu(convolve(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1))
        y = convolve(y, f"{block}.conv2", f"{block}.bn2", 1)
        if shrinks:
            x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = ops.relu(ops.add(x, y))
    x = ops.matmul(ops.reduce_mean(x, [2, 3]), weights["fc.weight"], False, True)
    return _finished(ops.add(x, weights["fc.bias"]), image, "logits")


def small_model(number: int) -> ov.Model:
    """Two dense layers. Given zeros it answers with its own number, which shows who answered."""
    rng = np.random.default_rng(number)
    first, second = (rng.standard_normal(s, np.float32) for s in ((128, 512), (512, 8)))
    features = ops.parameter([1, 128], np.float32, name="features")
    x = ops.matmul(ops.relu(ops.matmul(features, first, False, False)), second, False, False)
    return _finished(ops.add(x, np.float32(number)), features, "scores")


def _finished(result: Any, parameter: Any, name: str) -> ov.Model:
    result.output(0).get_tensor().set_names({name})
    return ov.Model([result], [parameter])


def main() -> None:
    kind, folder = sys.argv[1], Path(sys.argv[2])
    if kind == "resnet18":
        ov.save_model(resnet18(), folder / "1/model.xml", compress_to_fp16=False)
    for number in range(int(sys.argv[3]) if kind == "small" else 0):
        file = folder / f"small-{number}/1/model.xml"
        ov.save_model(small_model(number), file, compress_to_fp16=False)


main()
