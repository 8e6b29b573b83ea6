"""What a model's describing files settle, before any of its weights are fetched."""

import json
from typing import get_args

import pytest

from ovswap.config.spec import ModelSpec
from ovswap.errors import ModelUnavailable, OvswapError
from ovswap.protocol.base import Task
from ovswap.store import quantized
from ovswap.store.conversion import plan_export
from ovswap.store.preflight import ROUTES

BERT = {"type_vocab_size": 2}
IMAGES = {"image_size": 224, "num_channels": 3}
AUDIO = {"conv_dim": [512], "vocab_size": 32}
HALVES = {"is_encoder_decoder": True}
TOWERS = {"vision_config": {}, "text_config": {}}
LABELS = {"id2label": {"0": "no", "1": "maybe", "2": "yes"}}


def plan(folder, architecture, config, task=None):
    named = {"architectures": [architecture]} if architecture else {}
    (folder / "config.json").write_text(json.dumps(named | config))
    (folder / "preprocessor_config.json").write_text("{}")
    return plan_export(folder, ModelSpec(name="org/name", source="org/name", task=task))


@pytest.mark.parametrize(
    ("architecture", "config", "kind"),
    [
        ("T5ForConditionalGeneration", HALVES, "an encoder-decoder text model"),
        ("BartModel", HALVES, "an encoder-decoder text model"),
        ("BertForQuestionAnswering", BERT, "a question-answering model.*--task tensors"),
        ("DetrForObjectDetection", IMAGES | HALVES, "an object detector"),
        ("Dinov2Model", IMAGES, "an image encoder"),
        ("CLIPModel", TOWERS, "an image encoder"),
        ("LayoutLMv3ForTokenClassification", IMAGES, "an image model"),
        ("VisionEncoderDecoderModel", {"encoder": IMAGES} | HALVES, "an OCR"),
        ("Wav2Vec2ForCTC", AUDIO, "a CTC speech recognizer.*openai/whisper"),
        ("Wav2Vec2ForSequenceClassification", AUDIO | LABELS, "an audio model"),
        ("VitsModel", {"sampling_rate": 16000, "vocab_size": 38}, "an audio model"),
        (None, {"architecture": "resnet18", "pretrained_cfg": {}}, "a timm model.*resnet-50"),
        (None, {}, "a model of no stated kind.*--task"),
    ],
)
def test_a_model_that_no_task_serves_is_named(tmp_path, architecture, config, kind):
    with pytest.raises(ModelUnavailable, match=f"is {kind}"):
        plan(tmp_path, architecture, config)


@pytest.mark.parametrize(
    ("architecture", "config", "task"),
    [
        ("Gemma3ForConditionalGeneration", TOWERS, "text"),
        ("InternVLChatModel", {"vision_config": {}, "llm_config": {}}, "text"),
        ("MiniCPMV", {"vision_config": {}, "vocab_size": 9, "image_size": 448}, "text"),
        ("T5EncoderModel", HALVES, "embeddings"),
        ("BartForSequenceClassification", HALVES | LABELS, "classification"),
        ("SiglipForImageClassification", TOWERS | LABELS, "classification"),
        ("WhisperForConditionalGeneration", {"num_mel_bins": 80} | HALVES, "transcription"),
    ],
)
def test_their_lookalikes_are_served(tmp_path, architecture, config, task):
    assert plan(tmp_path, architecture, config).task == task


@pytest.mark.parametrize(
    ("architecture", "config", "allowed"),
    [
        ("T5ForConditionalGeneration", HALVES, ""),
        ("Dinov2Model", IMAGES, ""),
        ("Wav2Vec2ForCTC", AUDIO, "tensors"),
        ("Qwen2ForCausalLM", {}, "text embeddings rerank"),
        ("GPT2Model", {}, "text embeddings rerank classification entities"),
        ("BertModel", BERT, "embeddings rerank classification entities"),
        ("BertForMaskedLM", BERT, "embeddings tensors"),
        ("BertForQuestionAnswering", BERT, "embeddings tensors"),
        ("BertForSequenceClassification", BERT, "embeddings rerank classification tensors"),
        ("BertForTokenClassification", BERT, "embeddings entities tensors"),
        ("ViTForImageClassification", IMAGES, "classification tensors"),
        (None, {}, "text embeddings rerank classification entities transcription speech"),
    ],
)
def test_a_stated_task_is_refused_only_if_the_files_rule_it_out(
    tmp_path, architecture, config, allowed
):
    for task in get_args(Task):
        if task in allowed.split():
            assert plan(tmp_path, architecture, config, task).task == task
        else:
            with pytest.raises(OvswapError, match=f"cannot .* the {task} task"):
                plan(tmp_path, architecture, config, task)


@pytest.mark.parametrize(
    ("config", "method"),
    [
        ({"quantization": {"group_size": 64, "bits": 4}}, "Apple's MLX"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"quantization_config": {"quant_method": "fp8"}}, "fp8"),
        ({"quantization_config": {"quant_method": "exl2"}}, "exl2"),
        ({"quantization_config": {"load_in_8bit": True}}, "bitsandbytes"),
    ],
)
def test_weights_for_another_runtime_are_refused(tmp_path, monkeypatch, config, method):
    monkeypatch.setattr(quantized.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModelUnavailable, match=f"quantized with {method},"):
        plan(tmp_path, "LlamaForCausalLM", config)


@pytest.mark.parametrize("method", ["mxfp4", "gptq"])
def test_weights_that_have_a_reader_are_converted(tmp_path, monkeypatch, method):
    (tmp_path / "gptqmodel.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    config = {"quantization_config": {"quant_method": method}}
    assert plan(tmp_path, "LlamaForCausalLM", config).task == "text"


def test_an_image_classifier_must_say_how_its_images_are_prepared(tmp_path):
    plan(tmp_path, "ViTForImageClassification", IMAGES)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(OvswapError, match=r"no preprocessor_config\.json"):
        plan_export(tmp_path, ModelSpec(name="a", path=tmp_path))


def test_every_task_has_a_route_to_name():
    assert set(ROUTES) == set(get_args(Task))
