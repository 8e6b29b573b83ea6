"""What a plan takes from a model's graph, and which engines it falls back to."""

from dataclasses import replace

import msgspec
import pytest
from support import masked_decoder

from ovswap.config.spec import Policy, WorkerSpec
from ovswap.errors import ModelUnavailable
from ovswap.runtime.planning.cache_key import load_fingerprint
from ovswap.runtime.planning.machine import Device, Machine
from ovswap.runtime.planning.planner import Planner
from ovswap.store.inspection import inspect_model
from ovswap.store.measurements import Measurements

MACHINE = Machine((Device("CPU", "CPU", precision="f32"), Device("NPU", "NPU")))
F16_CACHE = '<rt_info><runtime_options><KV_CACHE_PRECISION value="f16" /></runtime_options>'


@pytest.fixture
def folder(home):
    return masked_decoder.write(home / "m", "causal")


def plan(facts, **spec):
    planner = Planner(MACHINE, Policy(), Measurements(facts.folder / "measured"))
    return planner.plan(WorkerSpec(name="a", **spec), facts, (), MACHINE.budgets(8 << 30), 0)


def rewrite(folder, *changes):
    file = folder / "openvino_model.xml"
    xml = file.read_text()
    for old, new in changes:
        assert old in xml
        xml = xml.replace(old, new)
    file.write_text(xml)


def test_a_cache_is_sized_in_the_precision_that_the_export_asks_for(folder):
    def tokens(**spec):
        return plan(inspect_model(folder), kv_cache=320 * 512, **spec).load.kv_tokens

    assert tokens() == 512
    rewrite(folder, ("</edges>", f"</edges>{F16_CACHE}</rt_info>"))
    assert tokens() == tokens(engine="batched") == 320
    assert tokens(properties={"KV_CACHE_PRECISION": "u8"}) == 512


@pytest.mark.parametrize("engine", ["auto", "stateful", "sequential"])
def test_a_model_without_attention_is_refused_in_plain_words(folder, engine):
    rewrite(folder, (".key", ".conv"), (".value", ".ssm"), ('"?,2,?,32"', '"?,64,16"'))
    with pytest.raises(ModelUnavailable, match="only recurrent layers, as Mamba and Falcon-Mamba"):
        plan(inspect_model(folder), engine=engine)


def test_every_model_has_an_engine_without_paged_attention_to_fall_back_to(folder):
    facts = inspect_model(folder)
    assert plan(facts, engine="batched").load.fallbacks == ("stateful", "sequential")
    for special in {"vision": True}, {"is_recurrent": True}:
        assert plan(replace(facts, **special)).load.fallbacks == ("sequential",)


def test_genai_is_told_where_long_rope_ends_its_context(folder):
    facts = replace(inspect_model(folder), short_rope_length=300)
    assert plan(replace(facts, vision=True)).load.max_length == 300
    assert plan(facts).load.max_length == 2048


def test_the_worker_is_told_what_the_plan_was_made_from(folder):
    facts = replace(inspect_model(folder), vision=True, is_recurrent=True, short_rope_length=300)
    load = plan(facts).load
    assert (load.vision, load.is_recurrent, load.short_rope_length) == (True, True, 300)


@pytest.mark.parametrize(
    ("changes", "spec", "engine", "public_name"),
    [
        ({}, {}, "paged", "paged"),
        ({"model_type": "idefics3"}, {"engine": "batched"}, "idefics", "sequential"),
        ({"task": "embeddings"}, {}, "embeddings", "batched"),
        ({"task": "rerank"}, {"engine": "stateful"}, "rerank", "stateful"),
        ({"task": "speech"}, {"device": "NPU"}, "speech", "sequential"),
        ({"task": "tensors"}, {"device": "NPU"}, "tensors", "batched"),
    ],
)
def test_the_real_engine_is_loaded_and_its_public_name_is_reported_and_hashed(
    folder, changes, spec, engine, public_name
):
    chosen = plan(replace(inspect_model(folder), **changes), **spec)
    assert chosen.load.engine == engine
    assert chosen.public_engine_name() == chosen.public_engine_name(engine) == public_name
    assert chosen.public_engine_name("stateful") == "stateful"
    filed = msgspec.structs.replace(chosen.load, engine=public_name)
    assert chosen.fingerprint == load_fingerprint(filed, None, ())
