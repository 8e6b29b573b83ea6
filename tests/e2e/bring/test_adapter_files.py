"""What is saved beside an adapter's weights decides how it is prompted, or that it is refused."""

import json
import shutil

import pytest
from support.adapters import peft_reference
from support.hub import local_hub
from support.models import run_ovswap
from support.retrieval_models import write_json
from support.server import Server
from support.tiny import random_decoder

from ovswap.errors import ModelUnavailable
from ovswap.store.adapters import inspect_adapter

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}### {{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}### assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def adapter():
    return peft_reference(random_decoder().parent / "source", r=2).folder


def started_with(adapter, target, start):
    config = json.loads((adapter / "adapter_config.json").read_bytes())
    changed = {"adapter_config.json": config | {"init_lora_weights": start}}
    return write_json(shutil.copytree(adapter, target), changed)


@pytest.mark.parametrize("start", ["loftq", "lora_ga", "OLoRA", "pissa_niter_4", "astra"])
def test_an_adapter_that_needs_a_changed_base_is_refused(adapter, tmp_path, start):
    with pytest.raises(ModelUnavailable, match=f"init_lora_weights: {start}; merge it"):
        inspect_adapter(started_with(adapter, tmp_path / "copy", start))


@pytest.mark.parametrize("start", [True, False, "Gaussian", "eva", "orthogonal"])
def test_a_start_that_leaves_the_base_alone_is_accepted(adapter, tmp_path, start):
    assert inspect_adapter(started_with(adapter, tmp_path / "copy", start)).updates


def test_a_pulled_adapter_is_prompted_with_its_own_template_unless_its_entry_has_one(adapter, home):
    trained = shutil.copytree(adapter, home / "trained")
    (trained / "chat_template.jinja").write_text(TEMPLATE)
    write_json(trained, {"tokenizer_config.json": {"eos_token": "<|endoftext|>"}})
    (home / "mine.jinja").write_text("{% for m in messages %}Mine: {{ m.content }}{% endfor %}")
    models = {
        "base": {"path": random_decoder()},
        "own": {"base": "base", "adapter": "Someone/lora"},
        "set": {"base": "base", "adapter": "Someone/lora", "chatTemplate": "mine.jinja"},
        "fixed": {"path": random_decoder(), "chatTemplate": "mine.jinja"},
        "over": {"base": "fixed", "adapter": "Someone/lora"},
    }
    own, mine = "### user\nHi<|endoftext|>### assistant\n", "Mine: Hi"
    with (
        local_hub({"Someone/lora": trained}, home / "hf") as hub,
        Server(home, config={"models": models}, environment=hub.environment) as server,
    ):
        checked = json.loads(run_ovswap(home, "check", server.config_file, "--json").stdout)
        tools = {each["id"]: each["templates"]["default"]["tools"] for each in checked["models"]}
        assert [name for name in models if "given to the template" in tools[name]] == ["own"]
        for name, prompt in {"own": own, "set": mine, "over": mine}.items():
            chat = server.chat(name, "Hi", max_tokens=1, logprobs=True)
            raw = server.openai.completions.create(
                model=name, prompt=prompt, max_tokens=1, temperature=0, logprobs=1
            )
            assert chat.usage.prompt_tokens == raw.usage.prompt_tokens, name
            assert chat.choices[0].logprobs.content[0].logprob == pytest.approx(
                raw.choices[0].logprobs.token_logprobs[0], abs=0.05
            )
