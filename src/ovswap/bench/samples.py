"""The small models and inputs that the benchmarks and the soak share."""

import io
import subprocess
import wave
from pathlib import Path

from ovswap.config.spec import ModelSpec
from ovswap.errors import OvswapError
from ovswap.store.environments import Environment
from ovswap.store.pulling import pull
from ovswap.store.repository import Repository
from ovswap.system import children, host

_SOURCES = {
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "whisper": "openai/whisper-base",
}
CLASSIFIERS = {
    "sentiment": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "entities": "dslim/bert-base-NER",
    "pictures": "google/vit-base-patch16-224",
}


def build_samples(*arguments: object) -> None:
    """Run programs/sample_models.py with these arguments."""
    build_with("ovswap.bench.programs.sample_models", *arguments)


def build_with(module: str, *arguments: object, environment: Environment | None = None) -> None:
    command = (environment or Environment.running()).command(module, *map(str, arguments))
    result = subprocess.run(command, env=children.environment(), capture_output=True, check=False)
    if result.returncode:
        last_lines = result.stderr.decode(errors="replace").splitlines()[-5:]
        ending = host.describe_exit(result.returncode)
        raise OvswapError("\n".join([f"building a model {ending}:", *last_lines]))


def pulled(name: str) -> Path:
    source = (_SOURCES | CLASSIFIERS)[name]
    return pull(ModelSpec(name=source, source=source), Repository.at(None))


def model_folders(scratch: Path) -> dict[str, Path]:
    build_samples("resnet18", scratch / "resnet")
    return {name: pulled(name) for name in _SOURCES} | {"resnet": scratch / "resnet/1"}


def silence(seconds: int) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(bytes(32_000 * seconds))
    return file.getvalue()
