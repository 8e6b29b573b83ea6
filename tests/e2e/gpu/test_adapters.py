"""An adapter's matrices are inputs that change shape, which the GPU plugin must follow."""

import numpy as np
import pytest
from e2e.gpu import models, rig
from support.adapters import random_adapter

pytestmark = pytest.mark.long


def test_a_base_and_its_adapter_in_turn_score_a_prompt_as_the_cpu_does(home):
    folder = models.int4_decoder()
    random_adapter(folder.parent / "source", home / "lora", r=4, lora_alpha=32)
    entries = {"gpu": {"path": folder}, "cpu": {"path": folder, **rig.EXACT_CPU}}
    entries |= {f"{name}-lora": {"base": name, "adapter": home / "lora"} for name in entries}
    with rig.GpuServer(home, {"models": entries}) as server:

        def logprobs(model):
            options = {"echo": True, "logprobs": 1, "max_tokens": 0}
            reply = server.openai.completions.create(model=model, prompt="Name a tea.", **options)
            return np.array(reply.choices[0].logprobs.token_logprobs[1:])

        expected = {ending: logprobs(f"cpu{ending}") for ending in ("", "-lora")}
        assert np.abs(expected[""] - expected["-lora"]).max() > 0.5
        for ending in "-lora", "", "-lora":
            np.testing.assert_allclose(logprobs(f"gpu{ending}"), expected[ending], atol=0.1)
        assert server.models()["gpu-lora"]["device"] == "GPU"
