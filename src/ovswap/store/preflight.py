"""Learn from a hub model's outline what it will serve, or refuse it before its weights come."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ovswap.config.spec import ModelSpec
from ovswap.errors import ModelUnavailable, StoreError
from ovswap.model_files.adapter_files import read_adapter_config
from ovswap.protocol.base import TENSOR_TASKS, Task
from ovswap.store.conversion import ExportPlan, plan_export
from ovswap.store.files import read_json
from ovswap.store.hub import HubModel
from ovswap.store.inspection import needs_conversion
from ovswap.store.repository import inspect_default_version
from ovswap.store.sentence_files import POOLING_FILE
from ovswap.store.stated_tasks import check_stated_task
from ovswap.store.tasks import is_described
from ovswap.store.versions import MODEL_SUFFIXES, model_file, served_versions

ROUTES: dict[Task, str] = {
    "text": "/v1/chat/completions",
    "embeddings": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "classification": "/v1/classify",
    "entities": "/v1/classify",
    "transcription": "/v1/audio/transcriptions",
    "speech": "/v1/audio/speech",
    "images": "/v1/images/generations",
    "tensors": "/v2/models/NAME/infer",
}
_WEIGHTS = (".safetensors", "pytorch_model.bin")
_NAMES_SHOWN = 3


def will_serve(task: Task, folder: Path | None = None) -> str:
    """A sentence for the user. `folder` holds the model or its outline."""
    caveat = _caveat(task, folder) if folder else None
    return f"It will serve the {task} task, {caveat or f'at {ROUTES[task]}'}"


def _caveat(task: Task, folder: Path) -> str | None:
    if task == "text" and not any(folder.glob("chat_template.*")):
        has_template = read_json(folder / "tokenizer_config.json").get("chat_template")
        return None if has_template else "at /v1/completions, since it has no chat template"
    if task == "embeddings" and needs_conversion(folder) and not (folder / POOLING_FILE).exists():
        return (
            f"at {ROUTES[task]}, but only once you set 'pooling', which its files do not state. It "
            "may not have been trained to embed, as sentence-transformers/all-MiniLM-L6-v2 was"
        )
    return None


def check_ready_made(spec: ModelSpec, model: HubModel, outline: Path) -> str:
    """Inspect the outline as a server will the model, and say what that will serve."""
    if model.is_adapter:
        try:
            read_adapter_config(outline)
        except ValueError as error:
            raise StoreError(f"the adapter {model.id} cannot be used: {error}") from None
        return "It is an adapter, which a config serves with `base` and `adapter`"
    with naming(outline, model.id):
        if spec.task:
            check_stated_task(outline, spec.task)
        try:
            facts = inspect_default_version(spec, outline)
        except ModelUnavailable as error:
            if model.offline:
                raise _partly_cached(model, str(error)) from None
            file = model_file(outline)
            if not (file or is_described(outline) or served_versions(outline, spec.versions)):
                raise StoreError(_why_no_model(model, "config.json")) from None
            if spec.task not in (None, *TENSOR_TASKS) and file and file.suffix == ".onnx":
                raise StoreError(
                    f"{model.id} is an ONNX file, which cannot serve the {spec.task} task; leave "
                    "the task out, or pull the model that it was exported from"
                ) from None
            raise
        return will_serve(facts.task, facts.folder)


def check_original(spec: ModelSpec, model: HubModel, outline: Path) -> ExportPlan:
    """How a model that is not ready-made will be converted."""
    if not (is_described(outline) and needs_conversion(outline)):
        lacking = "safetensors or PyTorch weights" if is_described(outline) else "config.json"
        if model.offline:
            raise _partly_cached(model, f"it has no {lacking}")
        raise StoreError(_why_no_model(model, lacking))
    with naming(outline, model.id):
        return plan_export(outline, spec)


@contextlib.contextmanager
def naming(folder: Path, name: str) -> Iterator[None]:
    """Errors speak of the model by its name, since the user will never see this work folder."""
    try:
        yield
    except (ModelUnavailable, StoreError) as error:
        error.args = (str(error).replace(str(folder), name),)
        raise


def _partly_cached(model: HubModel, cause: str) -> StoreError:
    return StoreError(f"the hub cannot be reached, and only part of {model.id} is cached: {cause}")


def _why_no_model(model: HubModel, lacking: str) -> str:
    files = [PurePosixPath(name) for name in model.files]
    described = {file.parent for file in files if file.name == "config.json"}
    inner = {str(f.parent) for f in files if f.name.endswith(_WEIGHTS) and f.parent in described}
    graphs = {str(file) for file in files if file.suffix in MODEL_SUFFIXES}
    if not (models := sorted(graphs | inner)):
        return (
            f"{model.id} holds no model that ovswap can read: it has no {lacking}, and no "
            "OpenVINO, ONNX or GGUF file; pull a copy that is in one of those formats"
        )
    shown = ", ".join(models[:_NAMES_SHOWN]) + (", ..." if len(models) > _NAMES_SHOWN else "")
    held = f"{len(models)} models" if len(models) > 1 else "a model in an unusual place"
    return (
        f"{model.id} holds {held} ({shown}); fetch the one that you want with 'hf download', and "
        "give ovswap its path"
    )
