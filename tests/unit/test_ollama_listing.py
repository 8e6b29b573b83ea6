import pytest
from support.call_styles import STYLES, sample_templates

from ovswap.api.ollama.listing import mentions_thinking
from ovswap.chat.analysis.analyze import learn

TEMPLATES = {**STYLES, **sample_templates()}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_listing_tells_from_a_templates_text_whether_its_model_thinks(name):
    profile = learn(TEMPLATES[name], {"bos_token": "<s>", "eos_token": "</s>"}, ())
    thinks = bool(profile.reasoning) or any(each.in_channels for each in profile.calls)
    assert mentions_thinking(TEMPLATES[name]) == thinks
