import json
from pathlib import Path

import pytest

from ovswap.config.formats import read_config
from ovswap.config.ovms.config_files import read_ovms_config
from ovswap.config.ovms.flag_models import graph_from_flags, with_cache_folder
from ovswap.config.ovms.flags import Flags
from ovswap.config.ovms.graph_files import graph_text
from ovswap.config.ovms.graph_schema import CALCULATORS
from ovswap.errors import ConfigError

SAMPLES = Path(__file__).parents[4] / "shared/samples"
GRAPH = """\
node: {
  calculator: 'HttpLLMCalculator'  # A comment with a { in it
  input_stream_handler { options { [mediapipe.Other.ext] { sync_set { tag_index: "L:0" } } } }
  node_options: {
    [type.googleapis.com / mediapipe.LLMCalculatorOptions]: {
      models_path: "PATH",
      device: "GPU", cache_size: 2
      plugin_config: '{"prompt_lookup": true, "CPU_THREADS_NUM": 4}'
      pipeline_type: LM
      max_num_sqs: 8
      cache_eviction_config { start_size: 32 }
    }
  }
}
"""


def write_config(folder, *entries, **more):
    file = folder / "config.json"
    file.write_text(json.dumps({"model_config_list": [{"config": e} for e in entries], **more}))
    return file


def write_graph(folder, text=GRAPH, encoding="utf-8"):
    folder.mkdir(parents=True)
    (folder / "graph.pbtxt").write_bytes(text.replace("\n", "\r\n").encode(encoding))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("path", ["../new/té st", r"..\new\té st", r"..\\new\\té st"])
def test_a_graphs_paths_start_from_the_base_path(tmp_path, encoding, path):
    write_graph(tmp_path / "org/m/1", GRAPH.replace("PATH", path), encoding)
    config = read_config(write_config(tmp_path, {"name": "org/m"}))
    (model,) = config.models
    assert (model.worker.path, model.worker.device, model.worker.kv_cache) == (
        tmp_path / "org/new/té st",
        "GPU",
        2 << 30,
    )
    assert (model.worker.engine, model.worker.tuning.prompt_lookup) == ("stateful", True)
    assert model.worker.properties == {"INFERENCE_NUM_THREADS": 4}
    unknown, ignored = config.warnings
    assert "line 10, max_num_sqs: unknown key; did you mean 'max_num_seqs'?" in unknown
    assert "line 11, cache_eviction_config: has no effect" in ignored


def test_entries_that_are_out_of_scope_fail_alone(tmp_path):
    write_graph(tmp_path / "good")
    write_graph(tmp_path / "python", 'node { calculator: "PythonExecutorCalculator" }')
    write_graph(tmp_path / "cut", GRAPH[:300])
    entries = [{"name": name} for name in ("good", "python", "cut")]
    entries += [{"name": "cloud", "base_path": "s3://b/m"}]
    entries += [{"name": "loader", "custom_loader_options": {"loader_name": "x"}}]
    more = {"pipeline_config_list": [{"name": "dag"}], "mediapipe_config_list": [{"name": "gone"}]}
    problems = {
        m.name: m.problem for m in read_config(write_config(tmp_path, *entries, **more)).models
    }
    assert problems.pop("good") is None
    causes = ["free-form", "graph.pbtxt, line", "cloud", "loaders", "does not exist", "DAG"]
    assert all(cause in problem for cause, problem in zip(causes, problems.values(), strict=True))


@pytest.mark.parametrize("form", ["// Mine\n{X}", "```json\n{X}\n```", "{X,}"])
def test_what_json_does_not_allow_is_named(tmp_path, form):
    (tmp_path / "config.json").write_text(form.replace("X", '"model_config_list": []'))
    with pytest.raises(ConfigError, match=r"line 1: .*no comments, code fences or trailing commas"):
        read_config(tmp_path / "config.json")


def test_an_idle_timeout_swaps_by_group(tmp_path):
    groups = {"a": "rag", "b": "rag", "c": "other", "p": "permanent"}
    file = write_config(tmp_path, *({"name": n, "group_name": g} for n, g in groups.items()))
    a, _, c, p = read_ovms_config(file, idle_timeout=30).models
    assert (
        a.worker.ttl,
        a.worker.coexistence.conflicts_with,
        c.worker.coexistence.conflicts_with,
    ) == (
        30,
        {"c"},
        {"a", "b"},
    )
    assert p.worker.pin


@pytest.mark.parametrize("calculator", CALCULATORS, ids=lambda each: each.task)
def test_a_written_graph_reads_back(tmp_path, calculator):
    flags = Flags(["--target_device", "GPU", "--num_streams=2", "--cache_dir", r"C:\é"], {}, [])
    file = tmp_path / "graph.pbtxt"
    file.write_text(graph_text(graph_from_flags(flags, calculator.task)), encoding="utf-8")
    config = read_config(file)
    (model,) = config.models
    assert (model.worker.task, model.worker.device, config.warnings) == (calculator.task, "GPU", ())
    assert model.worker.properties == {"NUM_STREAMS": 2, "CACHE_DIR": r"C:\é"}


def test_cache_dir_reaches_a_graph_unless_it_names_its_own(tmp_path):
    write_graph(tmp_path / "plain")
    write_graph(tmp_path / "own", GRAPH.replace('"prompt_lookup": true', '"CACHE_DIR": "mine"'))
    models = read_config(write_config(tmp_path, {"name": "plain"}, {"name": "own"})).models
    flags = Flags(["--cache_dir", str(tmp_path)], {}, [])
    folders = [with_cache_folder(model, flags).worker.properties["CACHE_DIR"] for model in models]
    assert folders == [str(tmp_path), "mine"]


@pytest.mark.skipif(
    not (SAMPLES / "ovms").exists(), reason="the other tools' sample files are not here"
)
def test_every_sample_file_is_understood(monkeypatch):
    for name in "HOME", "API_KEY_1", "API_KEY_2", "OPENROUTER_API_KEY":
        monkeypatch.setenv(name, name)
    files = [file for file in SAMPLES.glob("*/*") if file.suffix in (".json", ".pbtxt", ".yaml")]
    assert files
    for file in files:
        config = read_config(file)
        assert config.models or file.name == "config_metrics.json"
        assert not [m.problem for m in config.models if m.problem and file.suffix == ".pbtxt"]
        assert not [w for w in config.warnings if "unknown key" in w and ", ttl:" not in w]
    recipe = read_config(SAMPLES / "llama-swap/ovms_recipe.yaml").models
    assert [
        (model.worker.launch, len(model.worker.coexistence.conflicts_with)) for model in recipe
    ] == [(None, 3)] * 4
