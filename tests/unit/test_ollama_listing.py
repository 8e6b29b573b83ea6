from support.call_styles import TEMPLATES, each_template

from ovswap.api.ollama.listing import mentions_thinking
from ovswap.chat.analysis.analyze import analyze_template


@each_template
def test_a_listing_tells_from_a_templates_text_whether_its_model_thinks(name):
    profile = analyze_template(TEMPLATES[name], {"bos_token": "<s>", "eos_token": "</s>"}, ())
    thinks = bool(profile.reasoning) or any(each.in_channels for each in profile.calls)
    assert mentions_thinking(TEMPLATES[name]) == thinks
