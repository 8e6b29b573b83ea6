"""What a folder's small files say about its task and its pooling."""

import sys

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from safetensors.numpy import save_file
from support.retrieval_models import modules, write_json

from ovswap.config.ovms.graph_files import graph_from_options, graph_text
from ovswap.config.ovms.graph_models import model_from_graph
from ovswap.config.ovms.graph_schema import CALCULATORS
from ovswap.config.spec import Conversion, ModelSpec, WorkerOptions
from ovswap.errors import ModelUnavailable, StoreError
from ovswap.store.conversion import convert, convert_gguf
from ovswap.store.inspection import inspect_as_configured, inspect_model
from ovswap.store.originals import _original_of
from ovswap.store.retrieval import check_retrieval, pooling_of
from ovswap.system.writers import StillBeingWritten

MEAN = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False, "include_prompt": True}


def build(folder, architecture="BertModel", files=None, outputs=("last_hidden_state",)):
    ids = ops.parameter([-1, -1, 4], np.float32)
    states = ops.add(ids, np.ones(4, np.float32))
    model = ov.Model([states, ops.reduce_mean(states, np.array([1]))][: len(outputs)], [ids])
    for output, name in zip(model.outputs, outputs, strict=True):
        output.get_tensor().set_names({name})
    ov.save_model(model, folder / "openvino_model.xml")
    usual = {"config.json": {"architectures": [architecture]}, "tokenizer.json": {}}
    return write_json(folder, usual | (files or {}))


def ovms_graph(folder, **options):
    calculator = next(each for each in CALCULATORS if each.task == "embeddings")
    return graph_from_options(calculator, {"models_path": "./", **options}, folder)


@pytest.mark.parametrize(
    ("stated", "in_graph", "expected"),
    [(None, {}, "cls"), (MEAN, {}, "mean"), (MEAN, {"pooling": "LAST"}, "last")],
)
def test_ovms_setting_comes_first_then_the_files_then_cls(tmp_path, stated, in_graph, expected):
    facts = inspect_model(build(tmp_path, files=stated and {"1_Pooling/config.json": stated}))
    served = model_from_graph("a", tmp_path, ovms_graph(tmp_path, **in_graph), [])
    assert pooling_of(served.worker.options, facts) == expected


def test_a_graph_in_the_folder_counts_but_a_decoder_never_defaults_to_cls(tmp_path):
    (tmp_path / "graph.pbtxt").write_text(graph_text(ovms_graph(tmp_path)))
    assert pooling_of(WorkerOptions(), inspect_model(build(tmp_path))) == "cls"
    with pytest.raises(ModelUnavailable, match="Set 'pooling'"):
        pooling_of(WorkerOptions(), inspect_model(build(tmp_path, "Qwen3Model")))


@pytest.mark.parametrize(
    "stated",
    [
        {"pooling_mode": "max"},
        {"pooling_mode": ["cls", "mean"]},
        MEAN | {"pooling_mode_cls_token": True},
        {"pooling_mode_weightedmean_tokens": True},
    ],
)
def test_a_pooling_that_is_not_offered_is_never_replaced_by_another(tmp_path, stated):
    facts = inspect_model(build(tmp_path, files={"1_Pooling/config.json": stated}))
    with pytest.raises(ModelUnavailable, match="only cls, mean and last"):
        pooling_of(WorkerOptions(default_pooling="cls"), facts)


def test_a_graph_that_only_pools_gives_way_to_the_setting(tmp_path):
    facts = inspect_model(build(tmp_path, outputs=("token_embeddings", "sentence_embedding")))
    assert pooling_of(WorkerOptions(default_pooling="cls"), facts) is None
    assert pooling_of(WorkerOptions(pooling="cls"), facts) == "cls"


@pytest.mark.parametrize(
    ("record", "task"),
    [
        ({"source": "/models/Qwen3-Reranker-0.6B"}, "rerank"),
        ({"source": "C:\\models\\Qwen3-Embedding-0.6B\\1"}, "embeddings"),
        ({"source": "/hub/models--Qwen--Qwen3-Reranker-4B/snapshots/abc"}, "rerank"),
        ({"source": "/rerankers/Qwen3-4B"}, "text"),
        ({"source": "/models/mine", "task": "rerank"}, "rerank"),
    ],
)
def test_a_stored_model_keeps_the_task_that_it_was_converted_for(tmp_path, record, task):
    folder = tmp_path / "0123456789abcdef"
    assert inspect_model(build(folder, "Qwen3ForCausalLM", {"ovswap.json": record})).task == task


@pytest.mark.parametrize(
    ("model_id", "card", "original"),
    [
        ("OpenVINO/bge-int8-ov", "---\r\nbase_model: BAAI/bge\r\n---\r\n", "BAAI/bge"),
        ("A/b", "---\nbase_model:\n- BAAI/bge\nbase_model_relation: quantized\n---", "BAAI/bge"),
        ("A/b", " * Original model: [bge](https://huggingface.co/BAAI/bge)\n", "BAAI/bge"),
        ("A/bge-legal-ov", "---\nbase_model: BAAI/bge\n---", None),
        ("A/bge-ov", "---\nbase_model: [BAAI/bge, BAAI/other]\n---", None),
        ("A/bge-ov", "---\nbase_model: [\n---", None),
    ],
)
def test_a_card_names_the_original_of_a_copy(tmp_path, model_id, card, original):
    (tmp_path / "README.md").write_bytes(card.encode())
    assert _original_of(tmp_path, model_id) == original


@pytest.mark.parametrize(
    ("config", "kinds", "cause"),
    [
        ({"architectures": ["BertModel"]}, ("Pooling", "LayerNorm"), "safetensors is missing"),
        ({"architectures": ["BertModel"]}, ("Dense",), "lists no pooling"),
        ({"architectures": ["BertForSequenceClassification"]}, ("Dense",), "dense layer"),
        ({"architectures": ["FalconMambaForCausalLM"], "model_type": "falcon_mamba"}, (), "Mamba"),
    ],
)
def test_a_conversion_that_could_not_be_served_is_refused_at_once(tmp_path, config, kinds, cause):
    write_json(tmp_path, {"config.json": config, "modules.json": modules("Transformer", *kinds)})
    with pytest.raises(StoreError, match=cause):
        convert(tmp_path, tmp_path / "out", ModelSpec(name="a", path=tmp_path), converter=None)


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not say who writes a file")
@pytest.mark.parametrize("name", ["model.safetensors", "model.gguf"])
def test_weights_that_are_still_being_written_are_not_converted(tmp_path, name):
    with (tmp_path / name).open("wb") as weights, pytest.raises(StillBeingWritten, match=name):
        weights.truncate(1 << 20)
        if name.endswith(".gguf"):
            convert_gguf(tmp_path / name, tmp_path / "out")
        else:
            convert(tmp_path, tmp_path / "out", ModelSpec(name="a", path=tmp_path), converter=None)


@pytest.mark.parametrize("head", ["QuestionAnswering", "SequenceClassification"])
def test_an_export_with_only_a_tokenizer_ir_still_takes_tensors(tmp_path, head):
    config = {"architectures": [f"BertFor{head}"], "id2label": {"0": "no", "1": "yes"}}
    build(tmp_path, files={"config.json": config})
    (tmp_path / "tokenizer.json").rename(tmp_path / "openvino_tokenizer.xml")
    spec = ModelSpec(name="a", path=tmp_path)
    assert inspect_as_configured(spec, tmp_path, versioned=False).task == "tensors"


def with_dense_layer(folder, shape=(2, 4), **config):
    files = {
        "config.json": {"architectures": ["BertModel"], "hidden_size": 4},
        "modules.json": modules("Transformer", "Pooling", "Dense"),
        "1_Pooling/config.json": MEAN,
        "2_Dense/config.json": {"bias": False} | config,
    }
    build(folder, files=files)
    save_file({"linear.weight": np.ones(shape, np.float32)}, folder / "2_Dense/model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shape": (2, 5)}, "takes 5 values, but is given 4"),
        ({"bias": True}, "does not hold the weights"),
        ({"activation_function": "torch.nn.modules.activation.Hardtanh"}, "Hardtanh"),
        ({"use_residual": True}, "residual"),
        ({"module_input_name": "token_embeddings"}, "pooled vector"),
    ],
)
def test_a_layer_that_a_worker_would_run_wrongly_is_refused(tmp_path, options, cause):
    with pytest.raises(ModelUnavailable, match=cause):
        check_retrieval(WorkerOptions(), inspect_model(with_dense_layer(tmp_path, **options)))


def test_a_layer_that_is_cut_short_is_refused(tmp_path):
    assert inspect_model(with_dense_layer(tmp_path)).width == 2
    file = tmp_path / "2_Dense/model.safetensors"
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(ModelUnavailable, match="cut short"):
        check_retrieval(WorkerOptions(), inspect_model(tmp_path))


def test_an_embedder_that_is_exported_whole_is_not_quantized(tmp_path):
    with_dense_layer(tmp_path, use_residual=True)
    spec = ModelSpec(name="a", path=tmp_path, conversion=Conversion(weight_format="int8"))
    with pytest.raises(StoreError, match="use the weight format fp16"):
        convert(tmp_path, tmp_path / "out", spec, converter=None)
