"""What the kernels' rounding costs, against the plugin with no rounding of activations."""

import math
import statistics
from collections.abc import Iterator

from ovswap.bench.figures import Figure
from ovswap.bench.server import Server, serving
from ovswap.bench.setting import Setting, announce
from ovswap.config.text_files import read_text

_PASSAGE_CHARACTERS = 2000
_UNROUNDED = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


def perplexity(setting: Setting) -> Iterator[Figure]:
    if not setting.text:
        return
    text = read_text(setting.text)[: setting.count(12) * _PASSAGE_CHARACTERS]
    starts = range(0, len(text), _PASSAGE_CHARACTERS)
    passages = [text[start : start + _PASSAGE_CHARACTERS] for start in starts]
    for name, folder in ("first", setting.first), ("second", setting.second):
        announce(f"the {name} model's perplexity")
        plugin = {"path": folder, "mappedWeights": False, "properties": _UNROUNDED}
        config = {"models": {"ours": {"path": folder}, "plugin": plugin}, "conversationTTL": 0}
        with serving(config, setting.scratch) as server:
            ours, theirs = (_logprobs(server, side, passages) for side in ("ours", "plugin"))
        differences = [a - b for a, b in zip(ours, theirs, strict=True)]
        error = statistics.stdev(differences) / math.sqrt(len(differences))
        note = f"Over {len(ours)} tokens, the ratio's standard error is {error:.4f}."
        ours, theirs = ([math.exp(-statistics.fmean(each))] for each in (ours, theirs))
        measure = f"Perplexity of the {name} model"
        yield Figure(measure, "", ours, "cost", 1.005, "the plugin in f32", theirs, note)


def _logprobs(server: Server, model: str, passages: list[str]) -> list[float]:
    body = {"model": model, "echo": True, "logprobs": 1, "max_tokens": 0}
    replies = (server.request("/v1/completions", {**body, "prompt": each}) for each in passages)
    return [
        each for reply in replies for each in reply["choices"][0]["logprobs"]["token_logprobs"][1:]
    ]
