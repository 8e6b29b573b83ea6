"""What can be told of a model before it is converted, from its header or its config."""

import contextlib
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovswap.config.spec import ModelSpec
from ovswap.errors import ModelUnavailable
from ovswap.model_files.gguf_header import Unreadable, chunks_of, damaged, read_header
from ovswap.model_files.gguf_sampling import stated_sampling
from ovswap.model_files.gguf_support import check_model
from ovswap.protocol.base import Task
from ovswap.store.files import FileIdentity, file_identity, read_json
from ovswap.store.gguf_files import LLAMA_CPP_SAMPLING, gguf_refusal, is_gguf, parts_of
from ovswap.store.inspection import chat_templates_in, context_length_in, needs_conversion, width_in
from ovswap.store.quantized import check_quantization
from ovswap.store.sentence_files import stated_width
from ovswap.store.tasks import detect_task, task_in_name

_GGML_BYTES_PER_WEIGHT = {0: 4, 1: 2, 30: 2, 2: 0.57, 3: 0.63, 12: 0.63}
"""Once converted, by the numbers of F32, F16, BF16, Q4_0, Q4_1 and Q4_K. Others get eight bits."""
_WIDENED_BYTES_PER_WEIGHT = 1.07
_TOKENIZER_GROWTH = 3
"""As JSON, a vocabulary takes about this many times its size in a header."""
_GRAPH_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Preview:
    task: Task
    architecture: str
    context_length: int
    width: int
    chat_template: str
    generation_defaults: Mapping[str, Any]
    converted_bytes: int
    """An estimate."""
    scratch_bytes: int = 0
    """The further disk that the conversion takes while it runs."""


def preview_of(spec: ModelSpec) -> Preview:
    """Raises ModelUnavailable if a conversion is sure to fail. A GGUF file's header is read
    whole, which takes too long for a listing."""
    assert spec.path is not None
    try:
        if is_gguf(spec.path):
            return _preview_gguf(spec.path, file_identity(spec.path, samples_new=False))
        return _preview_weights(spec, spec.path)
    except OSError as error:
        cause = error.strerror or error
        raise ModelUnavailable(f"cannot read {error.filename or spec.path}: {cause}") from None


def expected_task(spec: ModelSpec) -> Task | None:
    """Cheap enough for a listing. None if only the conversion can tell."""
    assert spec.path is not None
    if spec.task:
        return spec.task
    if is_gguf(spec.path):  # Its name counts only for some architectures.
        return None if task_in_name(spec.path.name) else "text"
    with contextlib.suppress(ModelUnavailable, OSError):
        return detect_task(spec.path)
    return None


def check_gguf(file: Path) -> None:
    """Raises ModelUnavailable for what the file's first few kilobytes show."""
    for name in parts_of(file.name):
        if not file.with_name(name).is_file():
            raise ModelUnavailable(f"{file.with_name(name)} is missing; finish its download")
    if refusal := gguf_refusal(file):
        raise ModelUnavailable(f"{file} cannot be converted: {refusal}")


@functools.lru_cache(1024)
def _preview_gguf(file: Path, identity: FileIdentity) -> Preview:
    """`identity` is for the cache's key."""
    check_gguf(file)
    try:
        parts = [read_header(name, chunks_of(file.with_name(name))) for name in parts_of(file.name)]
        check_model(parts)
        for name, part in zip(parts_of(file.name), parts, strict=True):
            last = max((tensor.offset for tensor in part.tensors.values()), default=0)
            if part.data_start + last > file.with_name(name).stat().st_size and part.tensors:
                raise damaged(name)
    except Unreadable as error:
        raise ModelUnavailable(f"{file} cannot be converted: {error}") from None
    weights = sum(
        math.prod(tensor.shape) * _GGML_BYTES_PER_WEIGHT.get(tensor.type, _WIDENED_BYTES_PER_WEIGHT)
        for part in parts
        for tensor in part.tensors.values()
    )
    header = parts[0]
    return Preview(
        task="text",
        architecture=header.architecture,
        context_length=_count(header.get(".context_length")),
        width=_count(header.get(".embedding_length")),
        chat_template=str(header.get("tokenizer.chat_template", "")),
        generation_defaults=LLAMA_CPP_SAMPLING | stated_sampling(header),
        converted_bytes=int(weights) + header.data_start * _TOKENIZER_GROWTH + _GRAPH_BYTES,
    )


def _preview_weights(spec: ModelSpec, folder: Path) -> Preview:
    # These bring in the hub's library, which a server seldom needs.
    from ovswap.store.conversion import default_weight_format
    from ovswap.store.fit import BYTES_PER_PARAMETER

    config = read_json(folder / "config.json")
    if needs_conversion(folder):
        check_quantization(folder)
    task = spec.task or detect_task(folder)
    size = sum(file.stat().st_size for file in _weight_files(folder))
    is_f32 = (config.get("dtype") or config.get("torch_dtype")) == "float32"
    weight_format = spec.conversion.weight_format or default_weight_format(task, spec.device)
    converted = size / (4 if is_f32 else 2) * BYTES_PER_PARAMETER[weight_format]
    templates = chat_templates_in(folder, read_json(folder / "tokenizer_config.json"))
    return Preview(
        task=task,
        architecture=str(config.get("model_type", "")),
        context_length=context_length_in(config),
        width=stated_width(folder) or width_in(config),
        chat_template=templates.get("default", ""),
        generation_defaults=read_json(folder / "generation_config.json"),
        converted_bytes=int(converted) + _GRAPH_BYTES,
        scratch_bytes=size,
    )


def _weight_files(folder: Path) -> list[Path]:
    """Raises ModelUnavailable if the folder has only some of them."""
    inner = "*/" if (folder / "model_index.json").exists() else ""
    files = list(folder.glob(f"{inner}*.safetensors"))
    kind = "*.safetensors" if files else "*pytorch_model*.bin"
    for index in folder.glob(f"{inner}{kind}.index.json"):
        shards = read_json(index).get("weight_map")
        for name in sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else ():
            if not (index.parent / name).is_file():
                raise ModelUnavailable(f"{index.parent / name} is missing; finish its download")
    return files or list(folder.glob(f"{inner}{kind}"))


def _count(value: object) -> int:
    return value if isinstance(value, int) else 0
