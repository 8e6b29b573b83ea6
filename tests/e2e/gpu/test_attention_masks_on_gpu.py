"""The GPU plugin has kernels of its own for the window and the slopes that are put back."""

import numpy as np
import pytest
from e2e.gpu import rig
from support import masked_decoder

pytestmark = pytest.mark.long

TOKENS = masked_decoder.TOKENS[:40]
WINDOW = 19


@pytest.mark.parametrize("kind", ["window", "alibi"])
def test_a_mended_model_gives_its_own_logprobs_also_from_its_blob(home, kind):
    folder = masked_decoder.write(home / kind, kind, WINDOW)
    expected = masked_decoder.logprobs(kind, TOKENS, WINDOW)
    with rig.GpuServer(home, {"models": {"m": {"path": folder}}}) as server:

        def logprobs(tokens, **options):
            options |= {"max_tokens": 1, "temperature": 0, "logprobs": 0}
            reply = server.openai.completions.create(model="m", prompt=tokens, **options)
            return reply.choices[0].logprobs.token_logprobs

        of_tokens = expected[np.arange(len(TOKENS) - 1), TOKENS[1:]]
        assert logprobs(TOKENS, echo=True)[1 : len(TOKENS)] == pytest.approx(of_tokens, abs=0.05)
        server.change("unload", "m")
        for length in 30, 31, 40:  # A prompt, a lone token, and several after cached ones.
            assert logprobs(TOKENS[:length]) == pytest.approx(
                [expected[length - 1].max()], abs=0.05
            )
        status = server.models()["m"]
        assert (status["device"], status["engine"]) == ("GPU", "paged")
        assert server.hit_compile_cache("m")
