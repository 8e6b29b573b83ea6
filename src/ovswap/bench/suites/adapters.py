"""Twenty random adapters of rank 16, on every projection of the first model."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from ovswap.bench import workloads
from ovswap.bench.figures import MB, Figure
from ovswap.bench.server import Server, serving
from ovswap.bench.setting import Setting, announce
from ovswap.bench.workloads import fresh_prompt
from ovswap.model_files.adapter_files import CONFIG_FILE, WEIGHTS_FILE
from ovswap.store.files import folder_bytes
from ovswap.store.inspection import inspect_model
from ovswap.system import host

_COUNT, _RANK, _TOKENS = 20, 16, 16


def adapters(setting: Setting) -> Iterator[Figure]:
    folder, names = setting.scratch / "adapters", [f"adapter{at}" for at in range(_COUNT)]
    base = {"path": setting.first, "speculation": False}
    models = {name: {"base": "base", "adapter": folder / name} for name in names}
    for seed, name in enumerate(names):
        _write_adapter(folder / name, setting.first, seed)
    try:
        config = {"models": {"plain": base, "base": base, **models}}
        with serving(config, setting.scratch) as server:
            announce(f"{_COUNT} adapters")
            rates = [(_rate(server, name), _rate(server, "plain")) for name in names]
            ours, theirs = zip(*rates, strict=True)
            yield Figure("An adapter, one stream", "tokens/s", ours, "rate", 0.85, "none", theirs)
            held, plain = (host.private_bytes(server.models()[n]["pid"]) for n in ("base", "plain"))
            allowed = [(1.2 * plain + folder_bytes(folder)) / MB]
            measure, limit = f"{_COUNT} adapters, private memory", "1.2x the base, and the files"
            note = f"The base alone holds {plain / MB:.0f} MB."
            yield Figure(measure, "MB", [held / MB], "cost", 1, limit, allowed, note)
            pairs = [
                (server.first_token(name, fresh_prompt()), server.first_token(name, fresh_prompt()))
                for name in names[-2:] * 2 * setting.rounds
            ]
            changed, stayed = zip(*pairs, strict=True)
            yield Figure("Changing adapters", "s", changed, "cost", 1.2, "no change", stayed)
    finally:
        shutil.rmtree(folder)


def _rate(server: Server, model: str) -> float:
    question = workloads.messages(next(workloads.open_questions()).request)
    reply = server.generate(model, question, _TOKENS)
    return (_TOKENS - 1) / (reply.seconds - reply.first_token_seconds)


def _write_adapter(folder: Path, base: Path, seed: int) -> None:
    import numpy as np
    from safetensors.numpy import save_file

    rng = np.random.default_rng(seed)
    tensors = {
        f"base_model.model.{module}.lora_{half}.weight": (rng.random(shape, "f") - 0.5) / 100
        for module, (inputs, outputs) in inspect_model(base).graph.projections.items()
        for half, shape in (("A", (_RANK, inputs)), ("B", (outputs, _RANK)))
    }
    folder.mkdir(parents=True)
    save_file(tensors, folder / WEIGHTS_FILE)
    (folder / CONFIG_FILE).write_text(json.dumps({"peft_type": "LORA", "lora_alpha": _RANK}))
