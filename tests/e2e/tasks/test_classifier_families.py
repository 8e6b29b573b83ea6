"""Other architectures, with random weights, as `ovswap pull` converts them, beside transformers."""

import base64
import io

import pytest
import torch
from PIL import Image
from support.classifier_inputs import OPINIONS, pictures
from support.models import SENTIMENT, run_ovswap, transformers

pytestmark = pytest.mark.long

_BERT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_BERT |= {"num_attention_heads": 2, "initializer_range": 0.3}
_TOKENS = {"vocab_size": 30522, "pad_token_id": 0, "num_labels": 3}
TEXT_FAMILIES = {
    "XLMRoberta": _BERT,
    "DebertaV2": _BERT,
    "ConvBert": _BERT | {"embedding_size": 32},  # Its convolutions read the padding.
    "Llama": _BERT,
}
IMAGE_FAMILIES = {
    "ConvNext": ("ConvNext", {"hidden_sizes": [8, 8], "depths": [1, 1], "num_stages": 2}),
    "Swin": ("ViT", {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1]}),
    "MobileNetV2": ("MobileNetV2", {"depth_multiplier": 0.35}),
}


def served(home, serve, model, processor):
    for part in model.eval(), processor:
        part.save_pretrained(home / "weights")
    result = run_ovswap(home, "pull", home / "weights")
    assert result.returncode == 0, result.stderr
    return serve(config={"models": {"m": {"path": home / "weights"}}})


def assert_same_scores(server, inputs, expected):
    reply = server.http.post("/classify", json={"model": "m", "input": inputs})
    assert reply.status_code == 200, reply.text
    for own, theirs in zip(reply.json()["data"], expected, strict=True):
        by_label = sorted(theirs, key=lambda each: each["label"])
        assert own["probs"] == pytest.approx([each["score"] for each in by_label], abs=0.005)
    assert max(each[0]["score"] for each in expected) - min(e[0]["score"] for e in expected) > 0.02


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_a_family_of_text_classifiers(home, serve, family):
    library = transformers()
    library.set_seed(0)
    config = getattr(library, f"{family}Config")(**TEXT_FAMILIES[family], **_TOKENS)
    model = library.AutoModelForSequenceClassification.from_config(config)
    tokenizer = library.AutoTokenizer.from_pretrained(
        SENTIMENT, model_input_names=["input_ids", "attention_mask"]
    )
    server = served(home, serve, model, tokenizer)
    pipeline = library.pipeline("text-classification", model, tokenizer=tokenizer, top_k=None)
    assert_same_scores(server, OPINIONS[:45], pipeline(OPINIONS[:45]))


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_a_family_of_image_classifiers(home, serve, family):
    library, (processor_name, sizes) = transformers(), IMAGE_FAMILIES[family]
    library.set_seed(0)
    config = getattr(library, f"{family}Config")(**sizes, num_labels=3, initializer_range=0.3)
    model = library.AutoModelForImageClassification.from_config(config)
    processor, files = getattr(library, f"{processor_name}ImageProcessor")(), pictures()[:6]
    images = [Image.open(io.BytesIO(each)).convert("RGB") for each in files]
    with torch.no_grad():  # Its batch norms learn the size of their inputs.
        for _ in range(30):
            model(**processor(images[:3], return_tensors="pt"))
    server = served(home, serve, model, processor)
    pipeline = library.pipeline("image-classification", model, image_processor=processor)
    inputs = [{"b64": base64.b64encode(each).decode()} for each in files]
    assert_same_scores(server, inputs, pipeline(images))
