"""OVMS's llama-swap recipe, whole, with stand-ins for its four models."""

import json

from support import templates, tiny
from support.hub import local_hub
from support.models import run_ovswap
from support.recipe import recipe

PULLS = {
    "Example/embedder": "--task embeddings --pooling LAST",
    "Example/hermes": "--task text_generation --tool_parser hermes3",
    "Example/vision": "--task text_generation",
    "Example/mistral": "--task text_generation --tool_parser mistral",
}
PIXEL = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///ywAAAAAAQABAAACAUwAOw=="
LIGHT = {
    "name": "light",
    "parameters": {
        "properties": {"on": {"type": "boolean"}},
        "required": ["on"],
        "additionalProperties": False,
    },
}


def test_the_recipe(serve, tiny_chat, home):
    folders = [
        tiny.last_token_embedder(),
        templates.with_template(tiny_chat, home / "hermes", templates.HERMES),
        tiny.intern_vision(home / "vision"),
        templates.with_template(tiny_chat, home / "mistral", templates.MISTRAL),
    ]
    repository = {"OVMS_MODEL_REPOSITORY_PATH": str(home / "repository")}
    with local_hub(dict(zip(PULLS, folders, strict=True)), home / "hf") as hub:
        for name, options in PULLS.items():
            command = (
                f"--pull --model_name {name} --target_device CPU --cache_dir .ov_cache {options}"
            )
            result = run_ovswap(home, *command.split(), **hub.environment, **repository)
            assert result.returncode == 0, result.stderr
    (home / "config.yaml").write_text(recipe(*PULLS))
    server = serve("-listen", "127.0.0.1:{port}", "-watch-config", cwd=home, environment=repository)
    for _ in range(2):
        assert (
            len(
                server.openai.embeddings.create(model="Example/embedder", input="Hi")
                .data[0]
                .embedding
            )
            == 64
        )
        assert server.say("Example/vision", [{"type": "image_url", "image_url": {"url": PIXEL}}])
        for name in "Example/hermes", "Example/mistral":
            tools = {
                "tools": [{"type": "function", "function": LIGHT}],
                "tool_choice": {"function": LIGHT},
            }
            (call,) = (
                server.chat(name, "Light on.", max_tokens=150, **tools)
                .choices[0]
                .message.tool_calls
            )
            assert isinstance(json.loads(call.function.arguments)["on"], bool)
            assert [each["model"] for each in server.http.get("/running").json()["running"]] == [
                name
            ]
