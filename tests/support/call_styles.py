"""Small templates with made-up tags, one for each way of writing calls, and the sample ones."""

import re
from pathlib import Path

import pytest

SAMPLES = Path(__file__).parents[3] / "shared/samples/templates"

_FRAME = """\
{%- if tools %}<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.thinking %}<muse>{{ m.thinking }}</muse>{% endif %}{{ m.content }}
{%- if m.tool_calls %}OPENING{% for call in m.tool_calls %}{% set f = call.function %}\
CALL{% if not loop.last %}SEPARATOR{% endif %}{% endfor %}CLOSING{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
_TEXT_OR_JSON = "{{ v if v is string else v | tojson }}"


def _template(call, opening="", separator="", closing=""):
    parts = {"OPENING": opening, "CALL": call, "SEPARATOR": separator, "CLOSING": closing}
    return re.sub("|".join(parts), lambda match: parts[match[0]], _FRAME)


def _pairs(pair, separator=""):
    between = "{% if not loop.last %}" + separator + "{% endif %}"
    return "{% for k, v in f.arguments.items() %}" + pair + between + "{% endfor %}"


STYLES = {
    "object": _template('<do>{"tool": "{{ f.name }}", "with": {{ f.arguments | tojson }}}</do>'),
    "name last": _template(
        '{"input": {{ f.arguments | tojson }}, "n": {{ loop.index0 }}, "use": "{{ f.name }}"}',
        *("[RUN][", ", ", "]"),
    ),
    "unmarked": _template('{"name": "{{ f.name }}", "args": {{ f.arguments | tojson }}}', "", "; "),
    "name as key": _template('{"{{ f.name }}": {{ f.arguments | tojson }}}', "<|go|>[", ",", "]"),
    "header": _template(
        "<¦one¦>fn.{{ f.name }}#{{ loop.index0 }}<¦with¦>\n```\n{{ f.arguments }}\n```<¦done¦>",
        *("<¦all¦>", "\n", "<¦over¦>"),
    ),
    "tagged": _template(
        "<act>{{ f.name }}" + _pairs("<k>{{ k }}</k><v>" + _TEXT_OR_JSON + "</v>") + "</act>"
    ),
    "typed tags": _template(
        '<run tool="{{ f.name }}">'
        + _pairs('<in key="{{ k }}" text="{{ v is string }}">' + _TEXT_OR_JSON + "</in>")
        + "</run>",
        *("<runs>", "\n", "</runs>"),
    ),
    "escaped tags": _template(
        "<act {{ f.name }}>"
        + _pairs("<set {{ k }}>{{ (v if v is string else v | tojson) | e }}</set>")
        + "</act>"
    ),
    "tagged json": _template(
        "<act>{{ f.name }}" + _pairs("<k>{{ k }}</k><v>{{ v | tojson }}</v>") + "</act>"
    ),
    "python": _template(
        "{{ f.name }}(" + _pairs("{{ k }}={{ v | tojson }}", ", ") + ")", "<py>[", ", ", "]</py>"
    ),
    "own quotes": _template(
        "<|act|>{{ f.name }}{{ '{' }}"
        + _pairs("{{ k }}:{{ '<|q|>' ~ v ~ '<|q|>' if v is string else v | tojson }}", ",")
        + "}<|acted|>"
    ),
}


def sample_templates():
    """Real models' templates, by name. There are none in a plain clone."""
    files = sorted(SAMPLES.glob("*.jinja"))
    return {file.stem: file.read_text(encoding="utf-8") for file in files}


TEMPLATES = {**STYLES, **sample_templates()}
needs_samples = pytest.mark.skipif(
    len(TEMPLATES) == len(STYLES), reason=f"there are no real models' templates in {SAMPLES}"
)
each_template = pytest.mark.parametrize(
    "name", [*STYLES, *(sample_templates() or [pytest.param("real", marks=needs_samples)])]
)
"""Runs a test for each name in `TEMPLATES`, and reports a skip if the real ones are missing."""
