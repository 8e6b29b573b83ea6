"""The GPU plugin does not recognise LongRoPE's angles, and would compute them in f16."""

import pytest
from e2e.gpu import models, rig
from support.models import scratch_folder, transformers
from support.tiny import tiny

pytestmark = pytest.mark.long

ENGINES = "paged", "stateful", "batched"
PROMPT = "The ships left at dawn, and came back at dusk."


@tiny
def fast_turning_long_rope(folder):
    """Its angles at position 40 are a real model's at 4,000, which is too far to simulate."""
    library, tokenizer = transformers(), models.byte_tokenizer(folder)
    factors = {"short_factor": [1 / 128] * 24, "long_factor": [1.0] * 24}
    config = library.Phi3Config(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=512,
        original_max_position_embeddings=256,
        partial_rotary_factor=0.75,
        rope_parameters={"rope_type": "longrope", **factors},
        initializer_range=0.2,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
    )
    library.Phi3ForCausalLM(config).save_pretrained(folder)


@pytest.fixture(scope="module")
def server():
    entries = {"cpu": rig.EXACT_CPU} | {engine: {"engine": engine} for engine in ENGINES}
    entries = {name: {"path": fast_turning_long_rope(), **each} for name, each in entries.items()}
    with scratch_folder() as home, rig.GpuServer(home, {"models": entries}) as server:
        yield server


@pytest.mark.parametrize("engine", ENGINES)
def test_large_angles_give_the_cpus_tokens(server, engine):
    def logprobs(model):
        options = {"prompt": PROMPT, "max_tokens": 3, "temperature": 0, "logprobs": 0}
        return server.openai.completions.create(model=model, **options).choices[0].logprobs

    expected, got = logprobs("cpu"), logprobs(engine)
    assert got.tokens == expected.tokens
    assert got.token_logprobs == pytest.approx(expected.token_logprobs, abs=0.05)
    assert server.models()[engine]["engine"] == engine
