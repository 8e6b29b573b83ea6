"""Recognise keys and passwords, so that they can be kept out of logs and listings."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import urlsplit

from ovswap.config.spec import Config

_WORD = r"key|token|secret|password"
_ARGUMENT = re.compile(
    rf"(?i)((?:^|\s)(?:--?[\w-]*(?:{_WORD})[=\s]+|\w*(?:{_WORD})=|bearer\s+))(\S+)"
)
_MIN_LENGTH = 6
"""Hiding anything shorter would mask ordinary words."""


def secrets_in(config: Config) -> set[str]:
    found = [*config.policy.api_keys, *config.policy.admin_keys, *_in_environment(os.environ)]
    for model in config.models:
        if upstream := model.worker.upstream:
            found += [upstream.api_key or "", urlsplit(upstream.url).password or ""]
        if launch := model.worker.launch:
            found += _in_environment(launch.environment)
            found += (match[2] for match in _ARGUMENT.finditer(" ".join(launch.arguments)))
    return {each for each in found if len(each) >= _MIN_LENGTH}


def hide(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def command_without_secrets(command: str) -> str:
    return _ARGUMENT.sub(r"\1***", hide(command, _in_environment(os.environ)))


def _in_environment(variables: Mapping[str, str]) -> Iterator[str]:
    return (v for name, v in variables.items() if len(v) >= 8 and re.search(f"(?i){_WORD}", name))
