"""Choose a text model's engine."""

from typing import NamedTuple

from ovswap.config.spec import WorkerSpec
from ovswap.errors import ModelUnavailable
from ovswap.protocol.engines import ENGINES, EngineName, capabilities_of
from ovswap.runtime.planning.placement import Placement
from ovswap.store.inspection import ModelFacts


class Choice(NamedTuple):
    engine: EngineName
    reason: str


def choose_engine(spec: WorkerSpec, facts: ModelFacts, placement: Placement) -> Choice:
    if facts.task == "tensors":
        return Choice("batched", "it takes tensors")
    if facts.task == "text" and facts.is_recurrent and facts.graph.cached_layers == 0:
        raise ModelUnavailable(
            "it has only recurrent layers, as Mamba and Falcon-Mamba do, and no engine can run a "
            "model without attention; hybrids such as LFM2 and Granite 4 work"
        )
    if facts.model_type == "idefics3":
        return Choice("sequential", "GenAI has no pipeline for its architecture")
    if placement.name == "NPU":
        return Choice("sequential", "an NPU runs nothing else")
    if spec.engine not in ("auto", "paged"):
        if _suits(spec.engine, spec, facts):
            return Choice(spec.engine, "its config says so")
        return Choice("sequential", f"the {spec.engine} engine has no vision or speculation")
    if facts.task != "text" or facts.vision:
        return Choice("batched", "it has vision")
    if facts.is_recurrent:
        return Choice("batched", "it has a recurrent state, which no block can hold")
    if placement.name != placement.main.name:
        if (limit := context_limit(facts, "batched")) < facts.context_length:
            return Choice(
                "stateful", f"GenAI cannot follow its LongRoPE scaling past {limit} tokens"
            )
        return Choice("batched", f"{placement.name} may split it between devices")
    return Choice("paged", "it is a text model" if spec.engine == "auto" else "its config says so")


def fallbacks_of(engine: EngineName, spec: WorkerSpec, facts: ModelFacts) -> tuple[EngineName, ...]:
    """Only those with the same context, since prompts are checked before the load."""
    listed, context = capabilities_of(facts.task, engine).fallbacks, context_limit(facts, engine)
    usable = tuple(each for each in listed if context_limit(facts, each) == context)
    if facts.is_recurrent:  # Not every recurrent export can read a prompt in chunks.
        usable = tuple(each for each in usable if each != "stateful")
    return tuple(each for each in usable if _suits(each, spec, facts)) or usable


def _suits(engine: EngineName, spec: WorkerSpec, facts: ModelFacts) -> bool:
    capabilities, asks_for_speculation = ENGINES[engine], spec.draft or spec.tuning.prompt_lookup
    return (capabilities.has_vision or not facts.vision) and (
        capabilities.speculates or not asks_for_speculation
    )


def context_limit(facts: ModelFacts, engine: EngineName) -> int:
    """The most tokens for which this engine gives the model's true output.

    A LongRoPE model rescales every position once the longest sequence in an inference passes a
    boundary. GenAI's engines would carry on with the old KV cache, and would rescale the other
    sequences of a batch too, so they stop at the boundary.
    """
    if facts.task != "text" or ENGINES[engine].follows_long_rope or not facts.short_rope_length:
        return facts.context_length
    return min(facts.context_length, facts.short_rope_length)
