"""What each engine can do. Planning, sizing and loading read these rows, not engines' names."""

from dataclasses import dataclass
from typing import Literal

EngineName = Literal["paged", "batched", "stateful", "sequential"]
"""The text engines that a config can ask for. Other engines mostly have their task's name."""


@dataclass(frozen=True)
class EngineCapabilities:
    implementation: str
    """The engine's class, within `ovswap.worker`."""
    batches: bool = False
    """It runs several requests at once."""
    needs_tokenizer_ir: bool = False
    encodes_pictures: bool = False
    """With ovswap's own front ends, and so only for their families. GenAI has its own."""
    shrinks_sliding_layers: bool = False
    """A layer with a sliding window keeps fewer tokens than the others."""
    speculates: bool = True
    takes_adapters: bool = False
    follows_long_rope: bool = False
    maps_weights: bool = False
    """On a CPU, it can use the native kernels."""
    stores_conversations: bool = False
    releases_kv_cache: bool = False
    """It frees its KV cache when it parks on a GPU."""
    exports_own_blob: bool = False
    """It keeps its compiled model itself, instead of through OpenVINO's `CACHE_DIR`."""
    imports_cpu_blobs: bool = True
    """Even without the native extension."""
    cpu_kv_precision: str | None = None
    """What it asks for. Otherwise the model's graph or the plugin decides."""
    fallbacks: tuple[EngineName, ...] = ()
    """The engines to try, in order, if this one cannot run the model."""


_CLASSIFIER = EngineCapabilities("classification.engine.ClassifierEngine", batches=True)
ENGINES = {
    "paged": EngineCapabilities(
        "text.paged.engine.PagedEngine",
        batches=True,
        encodes_pictures=True,
        shrinks_sliding_layers=True,
        takes_adapters=True,
        maps_weights=True,
        follows_long_rope=True,
        stores_conversations=True,
        releases_kv_cache=True,
        exports_own_blob=True,
        imports_cpu_blobs=False,
        fallbacks=("stateful", "batched", "sequential"),
    ),
    "batched": EngineCapabilities(
        "text.genai.batched.BatchedEngine",
        batches=True,
        needs_tokenizer_ir=True,
        imports_cpu_blobs=False,
        fallbacks=("stateful", "sequential"),
    ),
    "sequential": EngineCapabilities(
        "text.genai.sequential.SequentialEngine",
        needs_tokenizer_ir=True,
        imports_cpu_blobs=False,  # An import can change a rotary embedding: see `rope_tables`.
    ),
    "stateful": EngineCapabilities(
        "text.stateful.engine.StatefulEngine",
        encodes_pictures=True,
        speculates=False,
        maps_weights=True,
        follows_long_rope=True,
        stores_conversations=True,
        releases_kv_cache=True,
        exports_own_blob=True,
        cpu_kv_precision="f16",
    ),
    "embeddings": EngineCapabilities(
        "retrieval.encoders.EmbeddingEngine", batches=True, maps_weights=True
    ),
    "rerank": EngineCapabilities(
        "retrieval.encoders.RerankEngine", batches=True, maps_weights=True
    ),
    "classification": _CLASSIFIER,
    "entities": _CLASSIFIER,
    "transcription": EngineCapabilities("media.transcription.TranscriptionEngine"),
    "speech": EngineCapabilities("media.speech.SpeechEngine"),
    "voice": EngineCapabilities("media.voices.VoiceEngine"),
    "images": EngineCapabilities("media.images.ImageEngine"),
    "tensors": EngineCapabilities("tensors.engine.TensorEngine", batches=True),
}
