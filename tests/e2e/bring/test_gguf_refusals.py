"""A GGUF file on a hub that cannot be served is refused from its header."""

import gguf
import pytest
from support.hub import local_hub
from support.models import run_ovswap
from support.random_gguf import write_random_gguf

from ovswap.bench.ports import free_port

HUB_ID = "Example/new-GGUF"
SIZE = 80 << 20
"""More than the hub sends while its flow is stopped, so a download would never end."""


@pytest.fixture
def hub(home):
    (origin := home / "origin").mkdir()
    with local_hub({HUB_ID: origin}, home / "hf") as hub:
        hub.origin = origin
        hub.flowing.clear()
        yield hub


def publish(hub, name, *arguments, **options):
    with write_random_gguf(hub.origin / name, *arguments, **options).open("ab") as file:
        file.truncate(SIZE)
    return hub.origin / name


def assert_only_headers_were_read(hub, home):
    ranges = [stated for method, path, stated in hub.requests if path.endswith(".gguf")]
    assert set(ranges) <= {f"bytes=0-{(64 << 20) - 1}"}
    assert not [each for each in (home / "models").rglob("*") if ".gguf" in each.name]


@pytest.mark.parametrize(
    "command", [["pull"], ["serve"], ["run", "Hello"]], ids=lambda words: words[0]
)
def test_a_command_refuses_an_architecture_before_the_download(hub, home, command):
    publish(hub, "new-Q4_K_M.gguf", "rwkv7")
    environment = hub.environment | {"OVSWAP_LISTEN": f"127.0.0.1:{free_port()}"}
    result = run_ovswap(home, command[0], HUB_ID, *command[1:], **environment)
    assert result.returncode and "not downloaded: its architecture is rwkv7" in result.stderr
    assert_only_headers_were_read(hub, home)


def test_a_pull_through_the_api_is_refused_too(hub, home, serve):
    publish(hub, "new-Q8_0.gguf", "qwen3", metadata={"qwen3.pooling_type": 3})
    server = serve("serve", environment=hub.environment)
    answer = server.http.post("/api/pull", json={"model": f"{HUB_ID}:Q8_0", "stream": False})
    assert answer.is_error and "it is an embedder" in answer.text
    assert_only_headers_were_read(hub, home)


def test_every_part_of_a_split_model_is_checked_first(hub, home):
    publish(hub, "new-00001-of-00002.gguf", "llama", metadata={"split.count": 2})
    assert "lacks new-00002-of-00002" in run_ovswap(home, "pull", HUB_ID, **hub.environment).stderr
    second = publish(hub, "new-00002-of-00002.gguf", "llama")
    entry = next(each for each in gguf.GGUFReader(second, "r+").tensors if each.name[:3] == "blk")
    entry.field.parts[4][0] = 99  # Its type.
    assert "ggml's type 99" in run_ovswap(home, "pull", HUB_ID, **hub.environment).stderr
    assert_only_headers_were_read(hub, home)
