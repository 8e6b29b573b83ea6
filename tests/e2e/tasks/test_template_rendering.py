from support.models import transformers

from ovswap.chat.templates import render_chat


def test_templates_render_as_in_transformers(small):
    template = """{{ bos_token }}
    {% for message in messages %}
        {% if message.role == 'system' %}{% continue %}{% endif %}
        {% generation %}
        {{ message | tojson }} {{ message.content | trim }}
        {% endgeneration %}
    {% endfor %}
    {% if tools is not none %}{{ tools | tojson(indent=2) }}{% endif %}{{ strftime_now('%Y') }}
"""
    messages = [{"role": "system", "content": "x"}, {"role": "user", "content": " <é> & '🙂' "}]
    reference = transformers().AutoTokenizer.from_pretrained(small)
    for tools in None, [{"type": "function", "function": {"name": "tide"}}]:
        expected = reference.apply_chat_template(
            messages, tools, chat_template=template, tokenize=False
        )
        variables = {"messages": messages, "tools": tools, "bos_token": reference.bos_token}
        assert render_chat(template, variables) == expected
