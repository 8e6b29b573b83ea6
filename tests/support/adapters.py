"""Random LoRA adapters, and what PEFT makes of them."""

import hashlib
import importlib.metadata
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from support.models import CACHE, building, transformers

PROMPT = "Paris lies on the Seine, and London on the Thames. " * 4


class Reference(NamedTuple):
    folder: Path
    """The adapter. It is kept between runs, so edit only a copy."""
    logprobs: np.ndarray
    """Of each of the prompt's tokens but the first."""
    base_logprobs: np.ndarray


def random_adapter(base, folder, **settings):
    """Saves it as PEFT does, and gives PEFT's model. The base may be a GGUF file."""
    library = transformers()
    import peft

    library.set_seed(0)
    place, options = (base.parent, {"gguf_file": base.name}) if _is_file(base) else (base, {})
    model = library.AutoModelForCausalLM.from_pretrained(place, dtype="float32", **options)
    model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **settings))
    model.save_pretrained(folder)
    return model.requires_grad_(False)


def peft_reference(base, prompt=PROMPT, **settings):
    """A random adapter with PEFT's logprobs for a text or tokens. Only a first call needs torch."""
    folder = CACHE / "adapters" / _digest(base, prompt, settings)
    with building(folder):
        if not (folder / "done").exists():
            shutil.rmtree(folder, ignore_errors=True)
            model = random_adapter(base, folder / "adapter", **settings)
            if isinstance(prompt, str):
                prompt = transformers().AutoTokenizer.from_pretrained(base)(prompt).input_ids
            adapted = _logprobs(model, prompt)
            with model.disable_adapter():
                np.save(folder / "logprobs.npy", [adapted, _logprobs(model, prompt)])
            (folder / "done").touch()
    return Reference(folder / "adapter", *np.load(folder / "logprobs.npy"))


def _logprobs(model, tokens):
    import torch

    logprobs = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(1)
    return logprobs[range(len(tokens) - 1), tokens[1:]].tolist()


def _digest(base, prompt, settings):
    """Of all that makes a reference. A local base counts by its content, and a hub's by its id."""
    releases = list(map(importlib.metadata.version, ("gguf", "peft", "torch", "transformers")))
    hub_id = base if isinstance(base, str) else None
    files = [] if hub_id else [base] if _is_file(base) else sorted(base.iterdir())
    digest = hashlib.sha256(repr((hub_id, prompt, settings, releases)).encode())
    for file in Path(__file__), *files:
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _is_file(base):
    return isinstance(base, Path) and base.is_file()
