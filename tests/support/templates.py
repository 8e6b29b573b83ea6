"""Chat templates in the styles of other model families, for the small model's weights."""

from support.models import linked_copy

_TURNS = """\
{%- if tools %}<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls or [] %}CALL{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
"""
HERMES = _TURNS.replace("CALL", "<tool_call>{{ call.function | tojson }}</tool_call>")
THINKING = HERMES + "{% if enable_thinking is not defined or enable_thinking %}<think>\n{% endif %}"
OPENS_ITS_OWN_THINKING = HERMES.replace(
    "{{ message.content }}",
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}",
)
OPENS_ITS_OWN_THINKING += "\n"  # Jinja drops the last one.
MISTRAL = _TURNS.replace(
    "CALL",
    "{% if call.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
    "[TOOL_CALLS][{{ call.function | tojson }}]",
)


def with_template(model, folder, template):
    (linked_copy(model, folder) / "chat_template.jinja").write_text(template)
    return folder
