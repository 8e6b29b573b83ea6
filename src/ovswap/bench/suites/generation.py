"""Tokens a second, beside the plugin's kernels, GenAI's pipeline and llama.cpp."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from ovswap.bench.figures import Figure
from ovswap.bench.memory_samples import memory_samples
from ovswap.bench.server import Reply, Server, serving
from ovswap.bench.suites import workloads
from ovswap.bench.suites.baselines import baseline, llama_server
from ovswap.bench.suites.machine_speeds import GB, memory_bandwidth
from ovswap.bench.suites.setting import Setting, announce, fresh_prompt
from ovswap.bench.suites.switching import MB

OURS, PLAIN, PLUGIN, GENAI = "ovswap", "speculation: false", "mappedWeights: false", "GenAI"
LLAMA, SPECULATING_LLAMA = "llama.cpp", "llama.cpp, speculating"
_STREAMS = 8
_CONTEXT = 8192

Side = Callable[[list[str], int, float], list[Reply]]
"""Answers these prompts at once, given the most tokens for each and the temperature."""


def generation(setting: Setting) -> Iterator[Figure]:
    keys = {OURS: {}, PLAIN: {"speculation": False}, PLUGIN: {"mappedWeights": False}}
    models = {name: {"path": setting.first, **own} for name, own in keys.items()}
    config = {"models": models, "conversationTTL": 0}
    with serving(config, setting.scratch) as server, baseline("genai", setting.scratch) as genai:
        genai.run("load", folder=setting.first, messages=workloads.messages("Hello."))
        pids = [server.change("load", name)["pid"] for name in models]

        def ask_genai(prompts: list[str], tokens: int, temperature: float) -> list[Reply]:
            return [Reply(**each) for each in genai.run("replies", prompts=prompts, tokens=tokens)]

        sides = {name: functools.partial(_ask, server, name) for name in models}
        with (
            memory_samples(pids[0], every=0.5) as our_peak,
            memory_samples(genai.process.pid, every=0.5) as their_peak,
        ):
            yield from _compare(setting, server, {**sides, GENAI: ask_genai})
        ours, theirs = [max(our_peak) / MB], [max(their_peak) / MB]
        yield Figure("Peak private memory", "MB", ours, "cost", 1.1, GENAI, theirs)


def _compare(setting: Setting, server: Server, sides: Mapping[str, Side]) -> Iterator[Figure]:
    def templated(task: workloads.Task) -> str:
        body = {"model": OURS, "messages": workloads.messages(task.request)}
        return str(server.call("/apply-template", body)["prompt"]) + task.opening

    def rounds_of(tasks: Iterator[workloads.Task], streams: int = 1) -> list[list[str]]:
        """The first warms each side up, and is not counted."""
        return [[templated(next(tasks)) for _ in range(streams)] for _ in range(setting.rounds + 1)]

    questions, tokens = workloads.open_questions(), max(8, setting.count(96))
    rivals = {name: sides[name] for name in (OURS, PLUGIN, GENAI)}
    with _llamas(setting, 1) as llamas:
        announce("one stream")
        weights, bandwidths = setting.first / "openvino_model.bin", list[float]()
        rounds = _between(
            rounds_of(questions), lambda: bandwidths.append(memory_bandwidth(weights))
        )
        replies, measure = _in_turn(rivals | llamas, rounds, tokens), "One stream, open questions"
        yield from _figures(measure, replies, _writing_rate, 1.3, 1.25)
        rates = [_writing_rate(each) for each in replies[OURS]]
        limits = [each / weights.stat().st_size for each in bandwidths]
        yield Figure(measure, "tokens/s", rates, "rate", 0.9, "the bandwidth's limit", limits)
        yield Figure("Memory bandwidth", "GB/s", [each / GB for each in bandwidths], "limit", None)
        replies = _in_turn(rivals | llamas, rounds_of(workloads.edits()), 2 * tokens)
        yield from _figures("One stream, editing code", replies, _writing_rate, 3, 2.5)
        per_step = [each.tokens / (each.tokens - each.accepted) for (each,) in replies[OURS]]
        yield Figure("Tokens a step, editing code", "", per_step, "limit", None)

    announce("speculation where it cannot help")
    ours = {name: sides[name] for name in (OURS, PLAIN)}
    replies = _in_turn(ours, rounds_of(questions) + rounds_of(questions), tokens, temperature=1)
    guessing, plain = ([_writing_rate(each) for each in replies[name]] for name in ours)
    yield Figure("One stream, temperature 1", "tokens/s", guessing, "rate", 0.97, PLAIN, plain)

    with _llamas(setting, _STREAMS) as llamas:
        announce(f"{_STREAMS} streams")
        replies = _in_turn(rivals | llamas, rounds_of(questions, _STREAMS), tokens // 2)
        yield from _figures(f"{_STREAMS} streams, in all", replies, _overall_rate, 1.2, 2.75)

    with _llamas(setting, 1) as llamas:
        announce("long prompts")
        llamas.pop(SPECULATING_LLAMA, None)
        for full, count in (2000, 3), (4000, 1):
            length = max(200, setting.count(full))
            prompts = [[workloads.long_prompt(each)] for each in (100, *[length] * count)]
            replies = _in_turn(rivals | llamas, prompts, 1)
            yield from _figures(f"Reading {length} tokens", replies, _reading_rate, 1.2, 2.2)


def _between(rounds: list[list[str]], measure: Callable[[], None]) -> Iterator[list[str]]:
    for prompts in rounds:
        yield prompts
        measure()


@contextlib.contextmanager
def _llamas(setting: Setting, slots: int) -> Iterator[dict[str, Side]]:
    """Started for each measure, since slots that it does not need would slow it down."""
    flags = {LLAMA: [], SPECULATING_LLAMA: ["--spec-type", "ngram-simple"]}
    common = ["--parallel", str(slots), "--ctx-size", str(_CONTEXT)]
    with contextlib.ExitStack() as stack:
        sides: dict[str, Side] = {}
        for name, own in flags.items() if setting.llama else ():
            server = stack.enter_context(llama_server(setting, *common, *own))
            sides[name] = functools.partial(_ask, server, name)
        yield sides


def _ask(
    server: Server, model: str, prompts: list[str], tokens: int, temperature: float
) -> list[Reply]:
    # A reply that went on past its end would repeat itself, which is easy to guess.
    fields = {"ignore_eos": False, "temperature": temperature, "seed": 1}
    with ThreadPoolExecutor(len(prompts)) as clients:
        return list(clients.map(lambda p: server.generate(model, p, tokens, **fields), prompts))


def _in_turn(
    sides: Mapping[str, Side], rounds: Iterable[list[str]], tokens: int, temperature: float = 0
) -> dict[str, list[list[Reply]]]:
    """A machine's speed drifts, so the sides take turns at each round's prompts."""
    replies: dict[str, list[list[Reply]]] = {name: [] for name in sides}
    for prompts in rounds:
        for name, side in sides.items():
            replies[name].append(side(prompts, tokens, temperature))
    return {name: each[1:] for name, each in replies.items()}


def _figures(
    measure: str,
    replies: Mapping[str, list[list[Reply]]],
    rate: Callable[[list[Reply]], float],
    genai_target: float,
    llama_target: float,
) -> Iterator[Figure]:
    rates = {name: list(map(rate, rounds)) for name, rounds in replies.items()}
    ours, targets = rates.pop(OURS), {PLUGIN: 1, GENAI: genai_target, LLAMA: llama_target}
    for name, theirs in rates.items():
        yield Figure(measure, "tokens/s", ours, "rate", targets.get(name), name, theirs)


def _writing_rate(replies: list[Reply]) -> float:
    (reply,) = replies
    return (reply.tokens - 1) / (reply.seconds - reply.first_token_seconds)


def _overall_rate(replies: list[Reply]) -> float:
    return sum(each.tokens for each in replies) / max(each.seconds for each in replies)


def _reading_rate(replies: list[Reply]) -> float:
    (reply,) = replies
    return reply.prompt_tokens / reply.first_token_seconds


def conversations(setting: Setting) -> Iterator[Figure]:
    config = {"models": {"first": {"path": setting.first}}}
    length = max(200, setting.count(4000))
    announce(f"a conversation of {length} tokens")
    prompts = [workloads.long_prompt(length) for _ in range(min(setting.rounds, 3))]
    lives = []
    for _ in "reading", "restoring":
        with serving(config, setting.scratch) as server:
            server.generate("first", fresh_prompt())
            lives.append([server.generate("first", prompt, tokens=16) for prompt in prompts])
    read, restored = ([each.first_token_seconds for each in replies] for replies in lives)
    yield Figure(f"Restoring {length} tokens", "s", restored, "faster", 15, "reading", read)
    changed = sum(before.text != after.text for before, after in zip(*lives, strict=True))
    yield Figure("Outputs changed by restoring", "", [changed], "limit", 0)
