"""LongRoPE, on a random-weight Phi-3, against transformers' pass over the whole sequence."""

import json
import random
import shutil

import numpy as np
import openai
import openvino as ov
import openvino.opset13 as ops
import pytest
from support.faults import injected
from support.models import linked_copy, scratch_folder, transformers
from support.precision import IN_F32
from support.server import Server
from support.tiny import DECODER, chat_tokenizer, tiny

from ovswap.worker.text.decoding.long_rope import with_precise_angles

BOUNDARY, CONTEXT = 300, 1200
# As Phi-4-mini's config.json has it, in the format of transformers 4.
ROPE = {
    "original_max_position_embeddings": BOUNDARY,
    "partial_rotary_factor": 0.75,
    "rope_theta": 10000.0,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0] * 24,
        "long_factor": [1 + index / 2 for index in range(24)],
    },
}
TOKENS = random.Random(0).sample(range(100, 40000), 1000)
# A tiny model prefills so quickly that a restore or a cut would seldom be thought worth it.
FREE_RESTORES = """
import sys
if "ovswap.worker" in sys.orig_argv:
    from ovswap.worker.text.stateful.cache import StatefulCache
    StatefulCache._seconds_to_move = lambda self, tokens: 0
"""


def use_older_format(folder):
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config | ROPE))


@tiny
def long_rope(folder):
    library = transformers()
    shape = {"hidden_size": 128, "max_position_embeddings": CONTEXT, "initializer_range": 0.12}
    config = library.Phi3Config(
        vocab_size=len(chat_tokenizer(folder)), pad_token_id=2, **DECODER | shape
    )
    # Rounded, so that the conversion to fp16 loses nothing.
    library.Phi3ForCausalLM(config).half().float().save_pretrained(folder)
    use_older_format(folder)


def export_only_short_scaling(folder):
    """As earlier releases of optimum-intel did."""
    model = ov.Core().read_model(long_rope() / "openvino_model.xml")
    (largest,) = (node for node in model.get_ops() if node.get_type_name() == "ReduceMax")
    largest.output(0).replace(ops.constant(np.int64(0)).output(0))
    shutil.copytree(long_rope(), folder, ignore=shutil.ignore_patterns("openvino_model.*"))
    ov.save_model(model, folder / "openvino_model.xml", compress_to_fp16=False)
    return folder


@pytest.fixture(scope="module")
def server():
    with scratch_folder() as home:
        use_older_format(older := linked_copy(long_rope(), home / "older"))
        models = {
            "newer": {"path": long_rope()},
            "older": {"path": older},
            "stateful": {"path": long_rope(), "engine": "stateful"},
            "short": {"path": export_only_short_scaling(home / "short")},
            "batched": {"path": long_rope(), "engine": "batched"},
            "sequential": {"path": long_rope(), "engine": "sequential"},
        }
        exact = {**IN_F32, "KV_CACHE_PRECISION": "f16"}
        models = {name: {**model, "properties": exact} for name, model in models.items()}
        environment = injected(home, FREE_RESTORES)
        with Server(home, config={"models": models}, environment=environment) as server:
            yield server


@pytest.fixture(scope="module")
def continue_as_reference(server):
    """Has a model continue a prompt, and checks each token. Gives the reply."""
    library, source = transformers(), long_rope().parent / "source"
    import torch

    reference = library.Phi3ForCausalLM.from_pretrained(source)
    tokenizer = library.AutoTokenizer.from_pretrained(source)

    def check(model, prompt, tokens=3):
        reply = server.openai.completions.create(
            model=model, prompt=prompt, max_tokens=tokens, temperature=0, logprobs=0
        )
        sequence, logprobs = list(prompt), []
        for _ in range(reply.usage.completion_tokens):
            with torch.no_grad():
                output = reference(torch.tensor([sequence]), use_cache=False, logits_to_keep=1)
            best = output.logits[0, -1].log_softmax(0).max(0)
            sequence.append(int(best.indices))
            logprobs.append(float(best.values))
        assert reply.choices[0].text == tokenizer.decode(sequence[len(prompt) :])
        assert reply.choices[0].logprobs.token_logprobs == pytest.approx(logprobs, abs=0.01)
        return reply

    return check


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("model", ["newer", "older", "stateful"])
@pytest.mark.parametrize("length", [BOUNDARY - 3, BOUNDARY, BOUNDARY + 1, 2 * BOUNDARY])
def test_prompts_and_replies_cross_the_boundary(continue_as_reference, model, length):
    reply = continue_as_reference(model, [length, *TOKENS[: length - 1]], 6)
    assert (reply.usage.completion_tokens, cached(reply)) == (6, 0)


@pytest.mark.parametrize("model", ["newer", "stateful"])
def test_a_conversation_is_reused_only_under_its_own_scaling(server, continue_as_reference, model):
    def cached_of(prompt, tokens=1):
        return cached(continue_as_reference(model, prompt, tokens))

    assert cached_of(TOKENS[:200]) == 0
    assert cached_of(TOKENS[:250]) == 200  # Kept.
    assert cached_of(TOKENS[:400]) == 0
    assert cached_of(TOKENS[:450]) == 400  # Kept.
    assert cached_of(TOKENS[:350] + TOKENS[600:700]) == 350  # Cut.
    assert cached_of(TOKENS[:100] + TOKENS[600:900]) == 100  # Cut to below the boundary.
    assert cached_of(TOKENS[:280]) == 250  # Restored from before the crossing.
    assert cached_of(TOKENS[:150] + TOKENS[600:650]) == 150  # Cut.
    server.change("unload", model)
    assert cached_of(TOKENS[:500]) == 450
    server.change("unload", model)
    assert cached_of(TOKENS[: BOUNDARY - 2], 6) == 280  # Its reply restores the long one.


def test_sequences_on_both_sides_of_the_boundary_run_together(server, continue_as_reference):
    model = server.change("load", "newer")
    assert (model["engine"], model["context_length"]) == ("paged", CONTEXT)
    prompts = [TOKENS[900 - length : 900] for length in (40, BOUNDARY - 2, BOUNDARY + 40)]
    options = {"model": "newer", "max_tokens": 6, "temperature": 0}
    together = server.openai.completions.create(prompt=prompts, **options)
    alone = [continue_as_reference("older", prompt, 6).choices[0].text for prompt in prompts]
    assert [choice.text for choice in together.choices] == alone


@pytest.mark.parametrize("model", ["batched", "sequential"])
def test_other_engines_stop_at_the_boundary(server, model):
    assert server.models()[model]["context_length"] == BOUNDARY
    with pytest.raises(openai.BadRequestError, match=f"context length is {BOUNDARY} tokens"):
        server.openai.completions.create(model=model, prompt=TOKENS[: BOUNDARY + 1])


def test_the_batched_engine_is_right_up_to_the_boundary(continue_as_reference):
    assert continue_as_reference("batched", TOKENS[: BOUNDARY - 3]).usage.total_tokens == BOUNDARY


def test_an_export_without_the_long_scaling_stops_at_the_boundary(continue_as_reference):
    reply = continue_as_reference("short", TOKENS[: BOUNDARY - 2], 10)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")
    with pytest.raises(openai.BadRequestError, match="convert it again"):
        continue_as_reference("short", TOKENS[: BOUNDARY + 1])


def test_the_angles_are_marked_as_precise_and_the_weights_are_not():
    file = long_rope() / "openvino_model.xml"
    weights = ov.Tensor(np.fromfile(file.with_suffix(".bin"), np.uint8))
    nodes = ov.Core().read_model(with_precise_angles(file), weights).get_ops()
    marked = [node for node in nodes if any("recis" in key for key in node.get_rt_info())]
    assert {"Select", "MatMul", "Sin", "Cos"} <= {node.get_type_name() for node in marked}
    assert all("rotary_emb" in node.friendly_name for node in marked if node.get_input_size() > 1)
