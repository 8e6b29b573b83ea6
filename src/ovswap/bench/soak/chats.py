"""Chats that share their openings, and whose answers only their own prompts can produce.

Each has the model repeat a word. A reply with any other word has seen another chat's tokens, or
has lost its own.
"""

import math
import random
import time
from dataclasses import dataclass
from typing import Any

import httpx

from ovswap.bench.soak.questions import Question
from ovswap.errors import OvswapError

API_KEYS = [f"soak-key-{number}" for number in range(4)]
SECOND_NAME = "chat-too"
MIN_PROBABILITY = 0.8
"""Four times that of all other tokens together, which no rounding in a batch can overturn."""

_WORDS = (
    *("river", "window", "green", "music", "paper", "water", "horse", "bread"),
    *("table", "light", "house", "glass", "money", "night", "plant", "train"),
    *("fish", "book", "rain", "gold", "milk", "door", "tree", "fire"),
)
_LONG_CHATS = 6
# This many put the word just past the first prefill chunk of 256 tokens, in its last block.
_LONG_EXAMPLES = 21
_SECOND_TURNS_IN_BURST = 12
_MIN_KEPT_SHARE = 0.5


@dataclass(frozen=True)
class _Style:
    system: str
    examples: tuple[str, ...]
    label: str = ""

    def chat(self, *words: str) -> Question:
        """The examples, then these words. All but the last have been answered."""
        *answered, word = *self.examples, *words
        messages = [{"role": "system", "content": self.system}]
        for each in answered:
            messages.append({"role": "user", "content": self.label + each})
            messages.append({"role": "assistant", "content": each})
        messages.append({"role": "user", "content": self.label + word})
        # A second token changes how a prompt's last block is cached.
        tokens = 2 if word in _WORDS[::4] else 1
        name = SECOND_NAME if word in _WORDS[::3] else "chat"
        body = {"model": name, "messages": messages, "max_tokens": tokens, "temperature": 0}
        key = random.Random(word).choice(API_KEYS)
        request = {"json": body, "headers": {"Authorization": f"Bearer {key}"}}
        return Question("chat", 0, "/v1/chat/completions", request, lambda r: _text(r)[: len(word)])


# The examples alone, which are sent first, must end inside a block, with room for the word.
_CONTINUED_STYLES = (
    _Style("Repeat the last word.", ("apple", "stone")),
    _Style("Echo.", ("cat", "red"), label="Word: "),
    # So short that the word is in the first block, which a warm-up may have begun.
    _Style("Repeat the word.", ("cat",)),
)
_REPEATED_STYLES = (
    _Style("Copy the word.", ("stone", "apple")),
    _Style("Say the same word.", ("red", "cat")),
)


@dataclass(frozen=True)
class Chat:
    question: Question
    word: str
    seconds: float
    """How long it took alone."""


@dataclass(frozen=True)
class Chats:
    first_turns: list[Question]
    """Each leaves a partly filled block in the cache."""
    second_turns: list[Chat]
    """These compete for those blocks."""
    repeated: list[Chat]
    """These share full blocks, and are cheap for as long as they stay cached."""
    long: list[Chat]

    def __len__(self) -> int:
        return len(self.second_turns + self.repeated + self.long)

    def burst(self, rng: random.Random) -> list[Chat]:
        repeated = rng.sample(self.repeated, len(self.repeated))
        return rng.sample(self.second_turns, _SECOND_TURNS_IN_BURST) + repeated


async def select_chats(client: httpx.AsyncClient) -> Chats:
    """Ask each chat alone, and keep those that the model is sure of."""
    second = [(style.chat(word), word) for style in _CONTINUED_STYLES for word in _WORDS[:12]]
    repeated = [(style.chat(word), word) for style in _REPEATED_STYLES for word in _WORDS]
    long = []
    for word in _WORDS[:_LONG_CHATS]:
        examples = random.Random(word).sample([w for w in _WORDS if w != word], _LONG_EXAMPLES)
        long.append((_CONTINUED_STYLES[0].chat(*examples, word), word))
    return Chats(
        first_turns=[style.chat() for style in _CONTINUED_STYLES],
        second_turns=await _keep_reliable(client, second),
        repeated=await _keep_reliable(client, repeated),
        long=await _keep_reliable(client, long),
    )


async def _keep_reliable(
    client: httpx.AsyncClient, chats: list[tuple[Question, str]]
) -> list[Chat]:
    kept = []
    for question, word in chats:
        began = time.monotonic()
        body = {**question.request["json"], "max_tokens": 1, "logprobs": True}
        reply = (await client.post(question.path, json=body)).raise_for_status().json()
        tokens = reply["choices"][0]["logprobs"]["content"]
        if _text(reply) == word and math.exp(tokens[0]["logprob"]) >= MIN_PROBABILITY:
            kept.append(Chat(question, word, time.monotonic() - began))
    if len(kept) < _MIN_KEPT_SHARE * len(chats):
        raise OvswapError(f"even alone, only {len(kept)} of {len(chats)} chats were answered well")
    return kept


def _text(reply: Any) -> str:
    return reply["choices"][0]["message"]["content"] or ""
