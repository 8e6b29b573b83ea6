"""A file that has its full size, but is still being written, must not answer."""

import contextlib
import os
import sys

import numpy as np
import openvino.opset13 as ops
import pytest
from support import masked_decoder, tensor_models
from support.masked_decoder import TOKENS
from support.server import eventually

from ovswap.protocol.loading import Load, TextEngineOptions
from ovswap.worker.weights.guard import WeightGuard

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="it cannot tell of writers")


@contextlib.contextmanager
def being_copied(file):
    content = file.read_bytes()
    with file.open("wb", buffering=0) as copy:
        copy.truncate(len(content))
        written = copy.write(content[: len(content) // 2])
        yield
        copy.write(content[written:])


def test_a_model_answers_only_once_its_copy_is_finished(serve, home):
    text = masked_decoder.write(home / "text", "causal")
    x = ops.parameter([1, 8], np.float32, name="x")
    tensors = tensor_models.save(home / "add", [x], {"y": ops.add(x, np.arange(8, dtype="f"))})
    question = {"model": "text", "prompt": TOKENS, "max_tokens": 1, "temperature": 0, "logprobs": 0}

    def ask():
        return (
            server.http.post("/v1/completions", json=question),
            server.http.post("/v1/models/add:predict", json={"instances": [[0] * 8]}),
        )

    with being_copied(text / "openvino_model.bin"), being_copied(tensors / "model.bin"):
        server = serve(config={"models": {"text": {"path": text}, "add": {"path": tensors}}})
        for reply in ask():
            assert reply.is_server_error and "model.bin is still being written" in reply.text
    eventually(lambda: all(reply.is_success for reply in ask()))
    completion, sums = (reply.json() for reply in ask())
    best = masked_decoder.logprobs("causal", TOKENS)[-1].max()
    assert completion["choices"][0]["logprobs"]["token_logprobs"] == [pytest.approx(best, abs=0.1)]
    assert sums["predictions"] == [list(range(8))]


@pytest.mark.parametrize(
    ("task", "path", "unfinished"),
    [
        ("text", "", "openvino_language_model.bin"),
        ("text", "", "chat_template.jinja"),
        ("text", "", "draft/small/openvino_model.bin"),
        ("embeddings", "", "openvino_tokenizer.bin"),
        ("transcription", "", "openvino_encoder_model.bin"),
        ("speech", "", "voices/ann.bin"),
        ("images", "", "unet/openvino_model.bin"),
        ("images", "", "tokenizer/openvino_tokenizer.bin"),
        ("tensors", "model.onnx", "model.onnx"),
        ("tensors", "model.onnx", "model.onnx_data"),
        ("tensors", "model.tflite", "model.tflite"),
        ("tensors", "model.pdmodel", "model.pdiparams"),
        ("tensors", "saved_model.pb", "variables/variables.data-00000-of-00001"),
    ],
)
def test_every_kind_of_file_is_checked(home, monkeypatch, task, path, unfinished):
    monkeypatch.setattr("ovswap.system.writers._WAIT_SECONDS", 0)
    (file := home / unfinished).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(b"weights")
    fields = {"engine": "batched" if task == "text" else task, "device": "CPU", "kv_tokens": 1}
    tuning = TextEngineOptions(draft_path=str(home / "draft/small"))
    order = Load(path=str(home / path), task=task, tuning=tuning, **fields)
    with being_copied(file), pytest.raises(OSError, match=f"{file.name} is still being written"):
        WeightGuard(order)
    with file.open("rb"):
        WeightGuard(order)


def test_where_writers_cannot_be_seen_a_new_file_with_a_blank_end_is_refused(home, monkeypatch):
    from ovswap.system import writers

    monkeypatch.setattr(writers, "_WAIT_SECONDS", 0)
    monkeypatch.setattr(writers.host, "has_writer", lambda _: None)
    (file := home / "model.bin").write_bytes(b"weights" * 50_000)
    with being_copied(file):
        with pytest.raises(OSError, match="its end is still blank"):
            writers.refuse_unfinished([file])
        os.utime(file, (1, 1))  # Some weights do end in zeros.
        writers.refuse_unfinished([file])
    writers.refuse_unfinished([file])
