"""Decide how an embedder is pooled, and refuse a retrieval model that would answer wrongly."""

from ovswap.config.spec import WorkerOptions
from ovswap.errors import ModelUnavailable
from ovswap.protocol.loading import Pooling
from ovswap.store.inspection import ModelFacts
from ovswap.store.sentence_files import POOLING_FILE


def check_retrieval(options: WorkerOptions, facts: ModelFacts) -> None:
    """Raise ModelUnavailable for an embedder or reranker that would answer wrongly."""
    sentence = facts.sentence
    if sentence.later_layers and (sentence.layers_problem or facts.task == "rerank"):
        remedy = f", and {sentence.layers_problem}; pull the original model instead"
        raise ModelUnavailable(
            f"its graph lacks the {' and '.join(sentence.later_layers)} layer that comes after "
            f"its transformer{remedy if facts.task == 'embeddings' else ''}"
        )
    if facts.task == "embeddings":
        pooling_of(options, facts)


def pooling_of(options: WorkerOptions, facts: ModelFacts) -> Pooling | None:
    """None if the model's graph pools. The order is OVMS's: the setting, the files, the default."""
    sentence = facts.sentence
    if sentence.needs_own_pooling:
        if options.pooling not in (None, sentence.pooling):
            raise ModelUnavailable(
                "its graph has its own pooling and the layers after it, which setting 'pooling' "
                "would skip; leave that out"
            )
        return None
    if options.pooling or sentence.pooled_width is not None:
        return options.pooling
    if sentence.pooling:
        return sentence.pooling
    if sentence.pooling_modes:
        raise ModelUnavailable(
            f"its 'pooling' is {' and '.join(sentence.pooling_modes)}, but only cls, mean and last "
            "are offered for this export; pull the original model instead"
        )
    beside = facts.ovms_options or WorkerOptions()
    # A decoder's first token has seen none of the text, so OVMS's default cannot be its pooling.
    default = None if facts.is_decoder else options.default_pooling or beside.default_pooling
    if pooling := beside.pooling or default:
        return pooling
    raise ModelUnavailable(
        f"it has no {POOLING_FILE} to say how its vectors are pooled. Set 'pooling' to cls, mean "
        "or last, as the original model's card says. Without a config file, run this with CLS, "
        f'MEAN or LAST, and restart: ovswap --configure --model_path "{facts.folder}" '
        "--pooling MEAN"
    )
