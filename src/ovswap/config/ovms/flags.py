"""Parse OVMS's command line, in its 2025 and 2026 spellings."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ovswap.config import home
from ovswap.config.ovms.classic_models import CLASSIC_KEYS
from ovswap.config.text_files import resolve_path
from ovswap.config.values import Section, Value, suggestion
from ovswap.errors import ConfigError

COMMAND_LINE = Path("the command line")

SWITCHES = (
    *("pull", "configure", "list_models", "overwrite_models", "metrics_enable", "version"),
    *("help", "verbose_response", "allow_credentials", "stateful", "low_latency_transformation"),
)
_SWITCH_OR_PATH = ("add_to_config", "remove_from_config")
PROPERTY_FLAGS = "num_streams", "max_prompt_len", "kv_cache_precision", "model_distribution_policy"
GRAPH_FLAGS = (
    *("max_num_seqs", "cache_size", "enable_prefix_caching", "dynamic_split_fuse", "pipeline_type"),
    *("max_num_batched_tokens", "tool_parser", "reasoning_parser", "response_parser"),
    *("enable_tool_guided_generation", "cache_interval_multiplier", "draft_source_model"),
    *("normalize", "truncate", "pooling", "max_allowed_chunks", "resolution", "max_resolution"),
    *("default_resolution", "num_images_per_prompt", "max_num_images_per_prompt"),
    *("guidance_scale", "default_num_inference_steps", "max_num_inference_steps"),
)
_OTHER_FLAGS = (
    *("config_path", "model_name", "model_path", "source_model", "model_repository_path", "task"),
    *("weight-format", "extra_quantization_params", "gguf_filename", "group_name", "vocoder"),
    *("port", "rest_port", "grpc_bind_address", "rest_bind_address", "rest_workers"),
    *("grpc_workers", "grpc_max_threads", "grpc_memory_quota", "grpc_channel_arguments"),
    *("log_level", "log_path", "file_system_poll_wait_seconds", "cache_dir", "cpu_extension"),
    *("custom_node_resources_cleaner_interval_seconds", "sequence_cleaner_poll_wait_minutes"),
    *("metrics_list", "allowed_origins", "allowed_methods", "allowed_headers", "api_key_file"),
    *("allowed_local_media_path", "allowed_media_domains", "idle_unload_timeout_seconds"),
    *("source_loras", "model_type"),
    *("device", "memory-budget", "max-resident", "prewarm", "load-ahead"),  # ovswap's own.
    *("parking", "park-devices"),
)
KNOWN = {*SWITCHES, *_SWITCH_OR_PATH, *PROPERTY_FLAGS, *GRAPH_FLAGS, *CLASSIC_KEYS, *_OTHER_FLAGS}


class UsageError(ConfigError):
    pass


class Flags(Section):
    """OVMS's command line as a `Section`, so that flags that nothing reads can be warned of."""

    def __init__(
        self,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        warnings: list[str],
        origin: Value | None = None,
    ) -> None:
        origin = origin or Value(None, COMMAND_LINE)
        given = {
            name: Value(text, origin.file, f"--{name}", origin.line)
            for name, text in _split(arguments).items()
        }
        super().__init__(Value(given, origin.file, origin.key, origin.line), warnings)
        self.environment = environment

    def has(self, name: str) -> bool:
        return self.optional(name, Value.text) not in (None, "false")

    def path(self, name: str) -> Path | None:
        return self.optional(name, lambda value: resolve_path(value.text(), Path.cwd()))

    def repository(self, fallback: Path | None = None) -> Path:
        stated = self.environment.get("OVMS_MODEL_REPOSITORY_PATH")
        default = resolve_path(stated, Path.cwd()) if stated else fallback or home.models_folder()
        return self.path("model_repository_path") or default

    def warn_of_unused(self) -> None:
        self.ignore(*(name for name in self._entries if name not in self._known))


def _split(arguments: Sequence[str]) -> dict[str, str]:
    flags: dict[str, str] = {}
    rest = list(reversed(arguments))
    while rest:
        argument = rest.pop()
        name, equals, text = argument.lstrip("-").partition("=")
        name = {"h": "help", "weight_format": "weight-format"}.get(name, name)
        if not argument.startswith("-"):
            raise UsageError(f"did not expect {argument!r}")
        if name not in KNOWN:
            raise UsageError(f"unknown option --{name}{suggestion(name, KNOWN)}")
        has_value = bool(rest) and not rest[-1].startswith("--")
        if equals:
            flags[name] = text
        elif name in SWITCHES:
            flags[name] = rest.pop() if rest[-1:] in (["true"], ["false"]) else "true"
        elif has_value:
            flags[name] = rest.pop()
        elif name in _SWITCH_OR_PATH:
            flags[name] = "true"
        else:
            raise UsageError(f"--{name} needs a value")
    return flags
