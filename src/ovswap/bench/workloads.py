"""The benchmarks' prompts. No prompt comes twice, since speculation drafts from old replies."""

import base64
import io
import itertools
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

Messages = list[dict[str, Any]]
Prompt = str | Messages

_WORDS = (  # noqa: SIM905
    "river stone market window garden letter winter bridge music paper island doctor morning "
    "engine forest kitchen silver travel number animal school coffee planet mirror"
).split()

_SUBJECTS = (  # noqa: SIM905
    "tides volcanoes vaccines inflation glaciers magnets elections bridges rainbows compilers "
    "earthquakes batteries satellites orchestras libraries bees submarines telescopes pensions "
    "antibiotics deserts hurricanes railways cameras dreams tariffs whales windmills comets "
    "refrigerators juries maps clocks viruses banks forests helicopters languages mirrors rivers"
).split()
_QUESTIONS = (
    "Explain in detail how {} work.",
    "Write an essay on why {} matter.",
    "What do people often get wrong about {}? Give a long answer.",
    "Tell a long story in which {} play a part.",
)
_FIELDS = (  # noqa: SIM905
    "price weight volume tax height width score age depth speed cost size count length mass rank"
).split()
_FUNCTIONS = (
    "def total_{0}(items):\n    result = 0\n    for item in items:\n"
    "        result += item.{0}\n    return result\n",
    "def largest_{0}(rows):\n    result = None\n    for row in rows:\n"
    "        if result is None or row['{0}'] > result:\n            result = row['{0}']\n"
    "    return result\n",
    "def by_{0}(records):\n    result = {{}}\n    for record in records:\n"
    "        result.setdefault(record.{0}, []).append(record)\n    return result\n",
    "def describe_{0}(thing):\n    result = str(thing.{0})\n    if thing.is_estimate:\n"
    "        result = 'about ' + result\n    return result\n",
    "def read_{0}(path):\n    with open(path) as file:\n"
    "        result = [float(line) for line in file if line.strip()]\n    return sorted(result)\n",
    "def valid_{0}(value, limit):\n    result = 0 <= value < limit\n    if not result:\n"
    "        print('bad {0}:', value)\n    return result\n",
)


class Workload(NamedTuple):
    request: str
    opening: str = ""
    """How the reply begins."""


def words(count: int) -> str:
    return " ".join(random.choices(_WORDS, k=count))


def fresh_question(length: int = 3) -> Messages:
    """A repeated prompt would come from the prefix cache."""
    return [{"role": "user", "content": f"{words(length)}: tell me a story."}]


def fresh_prompt() -> str:
    """About eight tokens, with no template."""
    return f"{words(3)} is a fine title."


def messages(request: str) -> Messages:
    return [{"role": "user", "content": request}]


def open_questions() -> Iterator[Workload]:
    for question in itertools.cycle(_QUESTIONS):
        for subject in random.sample(_SUBJECTS, len(_SUBJECTS)):
            yield Workload(question.format(subject))


def edits() -> Iterator[Workload]:
    """Left to itself a small model rewrites code, so the reply is begun for it."""
    for name in itertools.cycle(("answer", "outcome", "found", "output", "res", "ret")):
        pairs = zip(random.sample(_FUNCTIONS, 4), random.sample(_FIELDS, 4), strict=True)
        code = "\n".join(function.format(field) for function, field in pairs)
        request = f"Rename result to {name} in this code, and give all of it.\n\n{code}"
        yield Workload(request, f"```python\n{code.partition('result')[0]}{name}")


def long_prompt(tokens: int) -> str:
    return f"{words(tokens)}\n\nOnce upon a time"


def long_chat(tokens: int) -> Messages:
    """Four exchanges and a question, of about this many tokens in all."""
    roles = ["user", "assistant"] * 4
    length = tokens // len(roles) - 10  # A template's own tokens make up the rest.
    return [{"role": role, "content": words(length)} for role in roles] + fresh_question()


def picture(image_format: str) -> str:
    """640 by 480 pixels of coloured discs, as a file in base64."""
    image = Image.new("RGB", (640, 480), "white")
    for colour in random.sample(["red", "green", "blue", "yellow", "black", "purple"], 3):
        centre = random.uniform(0, image.width), random.uniform(0, image.height)
        ImageDraw.Draw(image).circle(centre, random.uniform(50, 120), colour)
    image.save(file := io.BytesIO(), image_format)
    return base64.b64encode(file.getvalue()).decode()


def picture_chat() -> Messages:
    url = f"data:image/png;base64,{picture('PNG')}"
    question = {"type": "text", "text": "Describe this picture."}
    return [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, question]}
    ]
