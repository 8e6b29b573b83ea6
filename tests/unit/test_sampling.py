import numpy as np
import pytest

from ovswap.inference.requests.sampling import SamplingFields
from ovswap.inference.requests.validation import validate
from ovswap.protocol.text import Sampling
from ovswap.worker.text.decoding.sampler import Sampler


@pytest.mark.parametrize(
    ("asked", "stated", "used"),
    [
        (None, None, 50),
        (None, 20, 20),
        (None, 0, None),
        (5, 20, 5),
        (-1, 20, None),
        (0, None, None),
    ],
)
def test_top_k_defaults_to_transformers_value(asked, stated, used):
    sampling = SamplingFields(top_k=asked).sampling({"top_k": stated}, max_tokens=1)
    assert sampling.top_k == used


def sampling_of(fields, stated=None):
    return validate(SamplingFields, fields).sampling(stated or {}, max_tokens=1)


@pytest.mark.parametrize(
    ("fields", "stated", "name", "used"),
    [
        ({}, {"min_p": 0.15}, "min_p", 0.15),
        ({"min_p": 0}, {"min_p": 0.15}, "min_p", 0),
        ({}, {"min_p": None}, "min_p", 0),
        ({}, {"repeat_last_n": 32}, "penalty_window", 32),
        ({"repeat_last_n": -1}, {"repeat_last_n": 32}, "penalty_window", None),
        ({"best_of": 2, "repetition_penalty": 1.3}, {}, "repetition_penalty", 1.3),
        ({"repeat_penalty": 0}, {"repetition_penalty": 1.3}, "repetition_penalty", 1),
        ({"temperature": 5}, {}, "temperature", 5),
        ({"temperature": -1}, {}, "temperature", 0),
        ({"do_sample": False}, {}, "temperature", 0),
        ({"random_seed": 7}, {}, "seed", 7),
    ],
)
def test_fields_and_the_models_defaults_reach_the_sampler(fields, stated, name, used):
    assert getattr(sampling_of(fields, stated), name) == used


def test_min_p_applies_after_top_p_as_in_transformers():
    # The other order would renormalise the first two, and top_p would then keep only the first.
    logits = np.log(np.array([0.45, 0.25, 0.1, 0.1, 0.1], np.float32))
    sampler = Sampler(Sampling(max_tokens=999, temperature=1, top_p=0.6, min_p=0.5), [], None)
    assert {sampler.sample(logits) for _ in range(200)} == {0, 1}
