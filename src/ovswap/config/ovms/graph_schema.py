"""The part of MediaPipe's graph format that OVMS's built-in tasks use, as protobuf messages."""

import functools
from dataclasses import dataclass

from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.message import Message

from ovswap.protocol.base import Task


@dataclass(frozen=True)
class Calculator:
    task: Task
    task_flag: str
    name: str
    side_packet: str
    device_field: str = "target_device"
    loops: bool = False
    stream: str = "HTTP_{}_PAYLOAD"

    @property
    def options(self) -> str:
        return f"{self.name.removeprefix('Http')}Options"


CALCULATORS = (
    Calculator(
        "text",
        "text_generation",
        "HttpLLMCalculator",
        "LLM_NODE_RESOURCES:llm",
        "device",
        loops=True,
    ),
    Calculator(
        "embeddings",
        "embeddings",
        "EmbeddingsCalculatorOV",
        "EMBEDDINGS_NODE_RESOURCES:embeddings_servable",
        stream="{}_PAYLOAD",
    ),
    Calculator(
        "rerank",
        "rerank",
        "RerankCalculatorOV",
        "RERANK_NODE_RESOURCES:rerank_servable",
        stream="{}_PAYLOAD",
    ),
    Calculator(
        "images",
        "image_generation",
        "ImageGenCalculator",
        "IMAGE_GEN_NODE_RESOURCES:pipes",
        "device",
    ),
    Calculator(
        "transcription",
        "speech2text",
        "S2tCalculator",
        "STT_NODE_RESOURCES:s2t_servable",
        loops=True,
    ),
    Calculator(
        "speech",
        "text2speech",
        "T2sCalculator",
        "TTS_NODE_RESOURCES:t2s_servable",
    ),
)

_COMMON = "models_path plugin_config"
# Fields by type. A star means repeated. A message with no fields accepts and drops anything.
MESSAGES: dict[str, dict[str, str]] = {
    "Outline": {"*NodeOutline": "node"},
    "NodeOutline": {"string": "calculator"},
    "Graph": {"*Node": "node"},
    "Node": {"*.google.protobuf.Any": "node_options"},
    "Ignored": {},
    "Voice": {"string": "name path"},
    "LLMCalculatorOptions": {
        "string": f"{_COMMON} device tool_parser reasoning_parser response_parser "
        "draft_models_path draft_device",
        "uint64": "cache_size max_num_seqs max_num_batched_tokens best_of_limit max_tokens_limit "
        "block_size cache_interval_multiplier draft_cache_size draft_block_size "
        "draft_max_num_seqs draft_max_num_batched_tokens",
        "bool": "dynamic_split_fuse enable_prefix_caching enable_tool_guided_generation "
        "draft_dynamic_split_fuse draft_eagle3_mode",
        "PipelineType": "pipeline_type",
        "TemplateMode": "chat_template_mode",
        "Ignored": "cache_eviction_config sparse_attention_config",
    },
    "EmbeddingsCalculatorOVOptions": {
        "string": f"{_COMMON} target_device",
        "bool": "normalize_embeddings truncate",
        "Pooling": "pooling",
    },
    "RerankCalculatorOVOptions": {
        "string": f"{_COMMON} target_device",
        "uint64": "max_allowed_chunks max_position_embeddings",
    },
    "ImageGenCalculatorOptions": {
        "string": f"{_COMMON} device max_resolution default_resolution resolution",
        "uint64": "max_num_images_per_prompt default_num_inference_steps max_num_inference_steps "
        "num_images_per_prompt",
        "double": "guidance_scale",
        "*Ignored": "lora_adapters composite_lora_adapters",
    },
    "S2tCalculatorOptions": {
        "string": f"{_COMMON} target_device",
        "bool": "enable_word_timestamps",
    },
    "T2sCalculatorOptions": {
        "string": f"{_COMMON} target_device",
        "double": "speed_min speed_max",
        "*Voice": "voices",
    },
}
_ENUMS = {
    "PipelineType": "AUTO LM VLM LM_CB VLM_CB OMNI",
    "TemplateMode": "JINJA MINJA",
    "Pooling": "CLS LAST MEAN",
}


def field_names(message: str) -> list[str]:
    return " ".join(MESSAGES[message].values()).split()


def new_message(name: str) -> Message:
    return message_factory.GetMessageClass(pool().FindMessageTypeByName(f"mediapipe.{name}"))()


@functools.cache
def pool() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(
        name="graph.proto", package="mediapipe", dependency=["google/protobuf/any.proto"]
    )
    for name, values in _ENUMS.items():
        enum = file.enum_type.add(name=name)
        for number, value in enumerate(values.split()):
            enum.value.add(name=value, number=number)
    for name, fields in MESSAGES.items():
        message = file.message_type.add(name=name)
        for kind, names in fields.items():
            for field_name in names.split():
                field = message.field.add(name=field_name, number=len(message.field) + 1)
                field.label = Field.LABEL_REPEATED if kind[0] == "*" else Field.LABEL_OPTIONAL
                if kind.islower():
                    field.type = getattr(Field, f"TYPE_{kind.upper()}")
                else:
                    field.type = Field.TYPE_ENUM if kind in _ENUMS else Field.TYPE_MESSAGE
                    field.type_name = kind.lstrip("*")
    descriptors = descriptor_pool.DescriptorPool()
    descriptors.AddSerializedFile(any_pb2.DESCRIPTOR.serialized_pb)
    descriptors.AddSerializedFile(file.SerializeToString())
    return descriptors
