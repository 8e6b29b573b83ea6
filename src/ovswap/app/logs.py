"""Send the log to stderr, and to a file if one is named."""

import logging
from pathlib import Path

from ovswap.config.secrets import secrets_in
from ovswap.config.spec import Config
from ovswap.errors import ConfigError
from ovswap.runtime.monitoring.log_buffer import FORMAT, MODEL_OUTPUT, SECRETS


def start_logging(config: Config, file: Path | None = None) -> None:
    policy = config.policy
    SECRETS.update(secrets_in(config))
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    try:
        handlers += [logging.FileHandler(file, encoding="utf-8")] if file else []
    except OSError as error:
        raise ConfigError(f"cannot write the log to {file}: {error.strerror}") from error
    for handler in handlers:
        handler.setFormatter(FORMAT)
    logging.basicConfig(level=logging.WARNING, handlers=handlers)
    logging.getLogger("ovswap").setLevel(policy.log_level.upper())
    logging.getLogger("python_multipart").setLevel(logging.ERROR)  # Bad forms are 400s already.
    MODEL_OUTPUT.propagate = policy.log_model_output or policy.log_level == "debug"
