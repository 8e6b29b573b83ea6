"""What is learned from a model's files, and which damage is found without loading them."""

import json
import os

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from ovswap.errors import ModelUnavailable
from ovswap.store.files import file_identity
from ovswap.store.inspection import inspect_model, needs_conversion

LAYOUTS = {
    "tensors": ["model"],
    "text": ["openvino_model", "openvino_tokenizer", "openvino_detokenizer"],
    "transcription": ["openvino_encoder_model", "openvino_decoder_model"],
    "images": ["vae_decoder/openvino_model", "unet/openvino_model"],
}
PAIRS = [(task, stem) for task, stems in LAYOUTS.items() for stem in stems]


def build(folder, task, half=False):
    x = ops.parameter([1, 64], np.float32)
    weights = np.arange(64, dtype=np.float32)
    for stem in LAYOUTS[task]:
        model = ov.Model([ops.multiply(ops.add(x, weights), weights + 1)], [x])
        ov.save_model(model, folder / f"{stem}.xml", compress_to_fp16=half)
    index = ["model_index.json"] if task == "images" else []
    for name in "config.json", "tokenizer.json", *index:
        (folder / name).write_text(json.dumps({}))
    return folder


@pytest.mark.parametrize(("task", "stem"), PAIRS)
@pytest.mark.parametrize(("suffix", "lost_bytes"), [(".bin", 1), (".xml", 10)])
def test_a_file_that_is_cut_short_is_named(tmp_path, task, stem, suffix, lost_bytes):
    assert inspect_model(build(tmp_path, task), task).task == task
    file = tmp_path / (stem + suffix)
    os.truncate(file, file.stat().st_size - lost_bytes)
    with pytest.raises(ModelUnavailable, match="pull the model again") as refusal:
        inspect_model(tmp_path, task)
    assert f"{file} is damaged" in str(refusal.value)


@pytest.mark.parametrize(("task", "stem"), PAIRS)
def test_missing_weights_are_named(tmp_path, task, stem):
    file = build(tmp_path, task) / f"{stem}.bin"
    file.unlink()
    with pytest.raises(ModelUnavailable, match=f"has no {file.name}"):
        inspect_model(tmp_path, task)


def test_a_graph_with_no_constants_needs_no_weights(tmp_path):
    x = ops.parameter([1], np.float32)
    ov.save_model(ov.Model([ops.relu(x)], [x]), tmp_path / "model.xml")
    (tmp_path / "model.bin").unlink()
    assert inspect_model(tmp_path).task == "tensors"


def test_a_damaged_file_that_nothing_loads_is_no_fault(tmp_path):
    (build(tmp_path, "text") / "openvino_model_qint8_quantized.xml").write_text("<net")
    assert inspect_model(tmp_path, "text").task == "text"


@pytest.mark.parametrize("task", ["tensors", "transcription"])
def test_half_floats_are_counted(tmp_path, task):
    assert inspect_model(build(tmp_path, task), task).half_float_bytes == 0
    facts = inspect_model(build(tmp_path, task, half=True), task)
    assert facts.half_float_bytes == len(LAYOUTS[task]) * 2 * 64 * 2


def test_a_path_that_cannot_be_read_is_unavailable(tmp_path):
    folder = tmp_path / ("long" * 100)
    with pytest.raises(ModelUnavailable, match="longlong"):
        inspect_model(folder)
    assert file_identity(folder) == ()
    assert not needs_conversion(folder)


def test_a_broken_link_does_not_hide_a_change_of_weights(tmp_path):
    (build(tmp_path, "text") / "notes.json").symlink_to(tmp_path / "gone")
    before = file_identity(tmp_path)
    os.utime(tmp_path / "openvino_model.bin", (1, 1))
    assert file_identity(tmp_path) != before
