"""A large store costs nothing while it stays as it is."""

import asyncio
import os

from ovswap.config.spec import Config, Policy
from ovswap.runtime.models import folder_watch
from ovswap.runtime.models.folder_watch import FolderWatch
from ovswap.store.offering import would_offer


def test_a_large_folder_is_read_when_it_changes_and_only_then(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_watch, "_SETTLE_SECONDS", 0.01)
    models = [tmp_path / f"model{number}" for number in range(2000)]
    for folder in models[7], tmp_path / ".unfinished":
        folder.mkdir()

    async def scenario():
        looks = asyncio.Queue()
        watch = FolderWatch(lambda: looks.put(None), lambda: models, poll_seconds=0.01)
        running = asyncio.create_task(watch.run())
        await asyncio.wait_for(looks.get(), 30)
        (tmp_path / ".unfinished/download").touch()
        await asyncio.sleep(0.3)
        assert looks.empty()
        (models[7] / "2").mkdir()
        await asyncio.wait_for(looks.get(), 30)
        running.cancel()

    asyncio.run(scenario())


def test_an_unknown_name_does_not_have_the_store_walked(tmp_path, monkeypatch):
    (tmp_path / "org/model").mkdir(parents=True)
    (tmp_path / "org/model/openvino_model.xml").touch()
    monkeypatch.delattr(os, "walk")
    config = Config(policy=Policy(repository=tmp_path), serves_store=True)
    names = ["org/model", "org/model:latest", "org/other", "org", "../x", "a\0b", "x" * 999]
    assert [name for name in names if would_offer(config, name)] == names[:2]
