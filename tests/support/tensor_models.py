"""Tensor models: ResNet-18, MiniLM as ONNX, and small graphs whose answers are plain."""

import functools
import shutil

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from support.models import CACHE, building, pulled


@functools.cache
def resnet():
    folder = CACHE / "resnet18"
    with building(folder):
        if not folder.exists():
            from ovswap.bench.samples import build_samples

            shutil.rmtree(draft := CACHE / "resnet18.draft", ignore_errors=True)
            build_samples("resnet18", draft)
            draft.rename(folder)
    return folder


def minilm_onnx():
    return pulled("Xenova/all-MiniLM-L6-v2")


def save(folder, inputs, outputs):
    for name, node in outputs.items():
        node.output(0).get_tensor().set_names({name})
    model = ov.Model(list(outputs.values()), inputs)
    ov.save_model(model, folder / "model.xml", compress_to_fp16=False)
    return folder


def adder(folder, amount, shape=(-1, 2)):
    x = ops.parameter(list(shape), np.float32, name="x")
    return save(folder, [x], {"y": ops.add(x, np.float32(amount))})


def counter(folder):
    """Adds each input to a total that it keeps as state."""
    x = ops.parameter([1, 2], np.float32, name="x")
    total = ops.add(ops.read_value(ops.constant(np.zeros((1, 2), np.float32)), "total"), x)
    total.output(0).get_tensor().set_names({"y"})
    model = ov.Model([ops.result(total)], [ops.assign(total, "total")], [x])
    ov.save_model(model, folder / "model.xml", compress_to_fp16=False)
    return folder


def copier(folder, element_types):
    """For each datatype, an input in_TYPE of two dimensions and an output out_TYPE like it."""
    inputs = {
        name: ops.parameter([-1, -1], kind, name=f"in_{name}")
        for name, kind in element_types.items()
    }
    outputs = {f"out_{n}": ops.reshape(x, ops.shape_of(x), False) for n, x in inputs.items()}
    return save(folder, list(inputs.values()), outputs)
