"""Say in a user's words what a `config.json` describes, and what to do if no task serves that."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

Medium = Literal["text", "images", "audio"]

_GENERATORS = ("ForCausalLM", "LMHeadModel", "ChatGLMModel")
_LANGUAGE_KEYS = {"llm_config", "language_config", "vocab_size"}
_IMAGE_KEYS = {"image_size", "num_channels", "pretrained_cfg"}
_AUDIO_KEYS = {"conv_dim", "num_mel_bins", "sampling_rate"}

_CHAT = "a chat model such as HuggingFaceTB/SmolLM2-360M-Instruct"
_EXPORT = "an ONNX or OpenVINO export of it would be served as raw tensors"


class Kind(NamedTuple):
    description: str
    nearest: str
    """The nearest thing that works."""


_BY_HEAD = {
    "ForQuestionAnswering": Kind(
        "a question-answering model",
        f"--task tensors serves its raw start and end logits, or ask {_CHAT}",
    ),
    "ForCTC": Kind(
        "a CTC speech recognizer",
        "--task tensors serves its raw logits, or transcribe with openai/whisper-base",
    ),
    "ObjectDetection": Kind("an object detector", _EXPORT),
    "Segmentation": Kind("an image segmenter", _EXPORT),
    "VisionEncoderDecoderModel": Kind(
        "an OCR or captioning model",
        "a chat model with vision, such as HuggingFaceTB/SmolVLM-256M-Instruct, reads images",
    ),
}
_TIMM = Kind("a timm model", "classify images with a transformers model, like microsoft/resnet-50")
_ENCODER_DECODER = Kind(
    "an encoder-decoder text model", f"to translate, summarize or answer, use {_CHAT}"
)


def architecture_in(config: Mapping[str, Any]) -> str:
    architectures = config.get("architectures")
    return str(architectures[0]) if isinstance(architectures, list) and architectures else ""


def medium_of(config: Mapping[str, Any]) -> Medium:
    """What the model cannot run without. A language model that also reads pictures needs text."""
    architecture = architecture_in(config)
    if architecture.endswith(_GENERATORS):
        return "text"
    if "vision_config" in config:
        generates = not architecture or architecture.endswith("ForConditionalGeneration")
        return "text" if generates or config.keys() & _LANGUAGE_KEYS else "images"
    keys = config.keys() | (inner if isinstance(inner := config.get("encoder"), dict) else ())
    if keys & _AUDIO_KEYS:
        return "audio"
    return "images" if keys & _IMAGE_KEYS or "ForImage" in architecture else "text"


def is_encoder_decoder(config: Mapping[str, Any]) -> bool:
    """An encoder that was saved without its decoder, such as T5's, keeps the whole's flag."""
    is_encoder_alone = architecture_in(config).endswith("EncoderModel")
    return bool(config.get("is_encoder_decoder")) and not is_encoder_alone


def unserved_kind(config: Mapping[str, Any]) -> Kind:
    """For a model that no task serves."""
    architecture, medium = architecture_in(config), medium_of(config)
    if kind := next((kind for head, kind in _BY_HEAD.items() if head in architecture), None):
        return kind
    if "pretrained_cfg" in config:
        return _TIMM
    role = "encoder" if architecture.endswith("Model") else "model"
    if medium == "images":
        return Kind(f"an image {role}", f"{_EXPORT}, and google/vit-base-patch16-224 gives labels")
    if medium == "audio":
        return Kind("an audio model", f"{_EXPORT}, and openai/whisper-base transcribes")
    if is_encoder_decoder(config):
        return _ENCODER_DECODER
    description = "an unknown kind of model" if architecture else "a model of no stated kind"
    return Kind(description, f"if it does one of ovswap's tasks, give --task; or else {_EXPORT}")
