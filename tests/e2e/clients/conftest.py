import json

import pytest
from support import models, templates
from support.precision import EXACT
from support.server import GREEDY_BY_DEFAULT, Server

from ovswap.bench.ports import free_port


@pytest.fixture(scope="module")
def entries(small, tiny_chat):
    """The first three share a worker."""
    with models.scratch_folder() as folder:
        short = models.linked_copy(tiny_chat, folder / "short")
        config = json.loads((short / "config.json").read_text())
        (short / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 256}))
        (own := folder / "own.jinja").write_text(templates.OPENS_ITS_OWN_THINKING)
        (thinking := folder / "thinking.jinja").write_text(templates.THINKING)
        coder = models.with_infill_tokens(tiny_chat, folder / "coder")
        yield {
            "plain": {"path": small},
            "thinking": {"path": small, "chatTemplate": thinking},
            "own": {"path": small, "chatTemplate": own},
            "own-batched": {"path": small, "chatTemplate": own, "engine": "batched"},
            "short": {
                "path": short,
                "filters": {"setParams": {"max_tokens?": 3}},
                **GREEDY_BY_DEFAULT,
            },
            "capped": {"path": tiny_chat, "contextLength": 512},
            "coder": {"path": coder, "properties": EXACT},
            "embed": {"path": models.pulled(models.EMBEDDER)},
            "rerank": {"path": models.pulled(models.RERANKER)},
        }


@pytest.fixture(scope="module")
def server(entries):
    port, settings = free_port(), {"recordPrompts": True, "models": entries}
    with (
        models.scratch_folder() as home,
        Server(home, "--ollama-listen", port, config=settings) as server,
    ):
        server.ollama_url = f"http://127.0.0.1:{port}"
        yield server
