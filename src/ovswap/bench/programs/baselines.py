"""python -m ovswap.bench.programs.baselines KIND: what people would run without ovswap.

Each line of input is a JSON pair, a method and its arguments. Each line of output is its result.
"""

import gc
import json
import os
import sys
import time
from typing import Any

from ovswap.programs.torch_imports import hide_broken_torchvision
from ovswap.system import host

Messages = list[dict[str, str]]


class Native:
    """optimum-intel at its fastest: compile_only, with a compile cache."""

    def __init__(self) -> None:
        hide_broken_torchvision()
        from optimum.intel import OVModelForCausalLM
        from transformers import AutoTokenizer

        self._load_model = OVModelForCausalLM.from_pretrained
        self._load_tokenizer = AutoTokenizer.from_pretrained
        self._model: Any = None

    def release(self) -> None:
        self._model = None
        gc.collect()

    def switch(self, folder: str, cache: str, prompt: str | Messages) -> dict[str, float]:
        """Time a load and a token. Freeing the last model and reading the tokenizer are untimed."""
        self.release()
        tokenizer: Any = self._load_tokenizer(folder)
        if not isinstance(prompt, str):
            prompt = tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, tokenize=False
            )
        inputs = tokenizer(prompt, return_tensors="pt")
        began = time.perf_counter()
        self._model = self._load_model(
            folder, device="CPU", compile_only=True, ov_config={"CACHE_DIR": cache}
        )
        loaded = time.perf_counter() - began
        self._model.generate(**inputs, max_new_tokens=1, do_sample=False)
        return {"loaded": loaded, "first_token": time.perf_counter() - began}


class GenAI:
    """The batching pipeline, called directly."""

    def __init__(self) -> None:
        import openvino_genai

        self._genai = openvino_genai
        self._pipeline: Any = None

    def load(self, folder: str, messages: Messages) -> None:
        """Compile it, and warm it up with one token."""
        scheduler = self._genai.SchedulerConfig()
        scheduler.enable_prefix_caching, scheduler.num_kv_blocks = True, 256
        self._pipeline = self._genai.ContinuousBatchingPipeline(folder, scheduler, "CPU")
        config = self._genai.GenerationConfig(max_new_tokens=1, ignore_eos=True)
        self._pipeline.generate([self._genai.ChatHistory(messages)], [config])

    def replies(self, prompts: list[str], tokens: int) -> list[dict[str, Any]]:
        """Greedy replies to all at once, each with the fields of a `Reply`."""
        config = self._genai.GenerationConfig(max_new_tokens=tokens)
        inputs = [self._pipeline.get_tokenizer().encode(each).input_ids for each in prompts]
        began, first = time.perf_counter(), 0.0
        handles = [self._pipeline.add_request(at, ids, config) for at, ids in enumerate(inputs)]
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
            if not first and handles[0].can_read():
                first = time.perf_counter() - began
        times = {"first_token_seconds": first, "seconds": time.perf_counter() - began, "text": ""}
        return [
            times | {"prompt_tokens": ids.size, "tokens": len(handle.read_all()[0].generated_ids)}
            for ids, handle in zip(inputs, handles, strict=True)
        ]


class Pipelines:
    """One `LLMPipeline` at a time, with a compile cache, in a process that stays alive."""

    def __init__(self) -> None:
        import openvino_genai

        self._genai = openvino_genai
        self._pipeline: Any = None

    def switch(
        self, folder: str, tokenizer: str | None, device: str, cache: str, prompt: str
    ) -> dict[str, float]:
        """The seconds of each phase, up to the first token. `tokenizer` is the folder of its IR,
        if the model's own has none."""
        began = time.perf_counter()
        self._pipeline = None
        dropped = time.perf_counter()
        given = [self._genai.Tokenizer(tokenizer)] if tokenizer else []
        # The CPU plugin cannot import a paged model's blob, and on Windows it crashes in trying.
        backend = {"ATTENTION_BACKEND": "SDPA"} if device == "CPU" else {}
        self._pipeline = self._genai.LLMPipeline(folder, *given, device, CACHE_DIR=cache, **backend)
        built = time.perf_counter()
        self._generate(prompt, 1)
        phases = {"drop": dropped - began, "build": built - dropped}
        return phases | {"first_inference": time.perf_counter() - built}

    def tokens_per_second(self, prompt: str, tokens: int) -> float:
        return float(self._generate(prompt, tokens).perf_metrics.get_throughput().mean)

    def _generate(self, prompt: str, tokens: int) -> Any:
        config = self._genai.GenerationConfig(
            max_new_tokens=tokens, ignore_eos=True, apply_chat_template=False
        )
        return self._pipeline.generate([prompt], config)


class Encoder:
    """The embedding or rerank pipeline, called directly."""

    def __init__(self) -> None:
        import openvino_genai

        self._genai = openvino_genai

    def load(self, folder: str, task: str) -> None:
        if task == "rerank":
            self._run = self._genai.TextRerankPipeline(folder, "CPU").rerank
        else:
            embed = self._genai.TextEmbeddingPipeline(folder, "CPU").embed_documents
            self._run = lambda query, texts: embed(texts)

    def encode(self, query: str, texts: list[str], batch_size: int) -> float:
        began = time.perf_counter()
        for start in range(0, len(texts), batch_size):
            self._run(query, texts[start : start + batch_size])
        return time.perf_counter() - began


class Tensors:
    """A tensor model, called asynchronously with the device kept full."""

    def load(self, file: str) -> None:
        import numpy as np
        import openvino as ov

        model = ov.compile_model(file, "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"})
        self._queue = ov.AsyncInferQueue(model)
        self._input = np.random.default_rng().random(list(model.input().shape), np.float32)
        self.rate(1)

    def rate(self, seconds: float) -> float:
        began, count = time.perf_counter(), 0
        while time.perf_counter() - began < seconds:
            self._queue.start_async(self._input, share_inputs=True)
            count += 1
        self._queue.wait_all()
        return count / (time.perf_counter() - began)


def main() -> None:
    host.die_with_parent()
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    kinds = {
        "native": Native,
        "genai": GenAI,
        "pipelines": Pipelines,
        "encoder": Encoder,
        "tensors": Tensors,
    }
    baseline = kinds[sys.argv[1]]()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        result = None if method == "ready" else getattr(baseline, method)(**arguments)
        print(json.dumps(result), file=answers, flush=True)


main()
