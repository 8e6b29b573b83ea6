"""python evaluate_tasks.py OUTPUT MODEL URL NAME...: run lm-evaluation-harness on small tasks.

It scores MODEL with transformers, and each NAME through the server at URL. It runs in the
harness's own environment.
"""

import json
import sys
from pathlib import Path

import datasets
import lm_eval
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

from ovswap.programs.torch_imports import hide_broken_torchvision

QUESTIONS = [
    ("What is the capital of France?", ["Paris.", "Rome.", "The capital of France is Paris."], 0),
    ("What is 2+2? Give only the number.", ["7", "4", "5"], 1),
    ("Is the sun cold? Answer with one word.", ["Yes.", "No."], 1),
    ("Which animal barks?", ["A cat.", "A fish.", "A dog."], 2),
    ("What colour is grass?", ["Green.", "Purple.", "Black."], 0),
    ("Which season follows winter?", ["Autumn.", "Spring."], 1),
    ("How many legs has a spider?", ["Two.", "Five.", "Eight."], 2),
    ("What do bees make?", ["Steel.", "Honey.", "Crème brûlée."], 1),
]
TEXTS = [
    "The ferry left at dawn, and the gulls followed it as far as the lighthouse. " * 2,
    "Bread needs flour, water, salt and time. Knead the dough until it is smooth, cover it, and "
    "leave it somewhere warm. When it has doubled, shape it, let it rise again, and bake it in a "
    "hot oven until it sounds hollow. Let it cool before you cut it, or the crumb will be gummy. "
    "It keeps for three days in a cloth, and after that it still makes good toast.",
]
WINDOW = 64
"""Shorter than the second text, which is then scored in two windows."""


def task(name, rows, output_type, metric, **fields):
    return {
        "task": name,
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(rows)),
        "test_split": "test",
        "output_type": output_type,
        "metric_list": [{"metric": metric}],
        **fields,
    }


def tasks(form):
    rows = [{"question": q, "choices": c, "label": at} for q, c, at in QUESTIONS]
    asking = "{{question}}" if form == "chat" else "Question: {{question}}\nAnswer:"
    choosing = {"doc_to_text": asking, "doc_to_choice": "choices", "doc_to_target": "label"}
    yield task(f"{form}_choice", rows, "multiple_choice", "acc", **choosing)
    if form == "plain":
        texts = [{"text": text} for text in TEXTS]
        whole = {"doc_to_text": "", "doc_to_target": "text"}
        yield task("rolling", texts, "loglikelihood_rolling", "word_perplexity", **whole)
        options = {"until": ["\n", "."], "max_gen_toks": 10, "do_sample": False}
        writing = {"doc_to_text": asking, "doc_to_target": "{{choices[label]}}"}
        yield task(
            "generation",
            rows,
            "generate_until",
            "exact_match",
            generation_kwargs=options,
            **writing,
        )


def evaluate(model):
    found = {}
    for form in "plain", "chat":
        outcome = lm_eval.simple_evaluate(
            model,
            tasks=list(tasks(form)),
            apply_chat_template=form == "chat",
            task_manager=TaskManager(include_defaults=False),
            bootstrap_iters=0,
        )
        for name, samples in outcome["samples"].items():
            (metric,) = (v for k, v in outcome["results"][name].items() if _is_metric(k))
            answers = [each for sample in samples for each in sample["filtered_resps"]]
            found[name] = {"metric": metric, "answers": answers}
    return found


def _is_metric(key):
    return key.endswith(",none") and "stderr" not in key


def main(output, original, url, *names):
    # Through an API, the harness takes two tokens off the length before it makes its windows.
    reference = get_model("hf")(original, device="cpu", dtype="float32", max_length=WINDOW)
    results = {"transformers": evaluate(reference)}
    for name in names:
        options = {"base_url": f"{url}/v1/completions", "tokenizer_backend": "huggingface"}
        served = get_model("local-completions")(
            model=name, tokenizer=original, max_length=WINDOW + 2, batch_size=4, **options
        )
        results[name] = evaluate(served)
    Path(output).write_text(json.dumps(results))


hide_broken_torchvision()
main(*sys.argv[1:])
