"""ovswap deletes only what it wrote, and never what a served name uses."""

import json

import pytest
from support.hub import local_hub
from support.models import run_ovswap
from support.tensor_models import adder

ONE, TWO, FREE, NUMBER = "org/one", "org/two", "org/free", "org/2025"


@pytest.fixture
def hub(home):
    sums = adder(home / "sums", 1)
    with local_hub(dict.fromkeys((ONE, TWO, FREE, NUMBER), sums), home / "hf") as hub:
        hub.run = lambda *arguments: run_ovswap(home, *arguments, **hub.environment)
        yield hub


def test_the_delete_route_spares_what_is_served_or_was_never_pulled(hub, serve, home):
    store = home / "models"
    for name in "served", "unserved":
        adder(store / "team" / name / "1", 1)
    hub.run("pull", FREE)
    hub.run("pull", NUMBER)
    models = {
        "base": {"source": ONE},
        "variant": {"base": "base"},
        "twin": {"source": ONE, "description": "another name"},
        "by-path": {"path": store / NUMBER},
        "own": {"path": store / "team/served"},
    }
    server = serve(config={"models": models}, environment=hub.environment)
    serve(config={"models": {"elsewhere": {"source": TWO}}}, environment=hub.environment).models()
    before = sorted(store.glob("[!.]*/**/*"))

    def delete(name):
        return server.http.request("DELETE", "/api/delete", json={"model": name}).status_code

    names = [*models, ONE, TWO, NUMBER, "team/served", "team/unserved"]
    assert {name: delete(name) for name in names} == dict.fromkeys(names, 400)
    for name, cause in (TWO, "--yes"), ("team/unserved", "did not pull"), ("org", "is not in"):
        assert cause in hub.run("rm", name).stderr
    assert sorted(store.glob("[!.]*/**/*")) == before
    assert delete(FREE) == 200 and not (store / FREE).exists()
    listed = [each["id"] for each in json.loads(hub.run("list", "--json").stdout)["models"]]
    assert listed == [NUMBER, ONE, TWO, "team/served", "team/unserved"]


def test_the_users_files_outlast_an_update_and_a_removal(hub, home):
    folder = home / "models" / ONE
    hub.run("pull", ONE)
    for name in "graph.pbtxt", "mine.jinja":
        (folder / name).write_text(name)
    assert hub.run("pull", ONE, "--again").returncode == 0
    removal = hub.run("rm", ONE)
    assert "graph.pbtxt, mine.jinja" in removal.stderr and not (folder / "model.bin").exists()
    assert json.loads(hub.run("list", "--json").stdout)["models"] == []
    assert "is ready" in hub.run("pull", ONE).stderr and (folder / "model.bin").exists()
    assert all((folder / name).read_text() == name for name in ("graph.pbtxt", "mine.jinja"))
