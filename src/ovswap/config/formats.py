"""Read a config file of whichever format it is in."""

import re
from dataclasses import replace
from pathlib import Path

from ovswap.config.spec import Config
from ovswap.config.text_files import read_text

_OVMS_LIST = re.compile(r'"(model|mediapipe)_config_list"\s*:')


def read_config(path: Path) -> Config:
    path = path.absolute()
    if path.suffix.lower() == ".pbtxt":
        from ovswap.config.ovms.graph_models import model_from_graph_file

        warnings: list[str] = []
        model = model_from_graph_file(path.parent.name, path.parent, path, warnings)
        return Config(models=(model,), warnings=tuple(warnings), files=(path,))
    if path.is_file() and _OVMS_LIST.search(read_text(path)):
        from ovswap.config.ovms.config_files import read_ovms_config

        return read_ovms_config(path)
    from ovswap.config.native.reader import read_yaml_config

    config = read_yaml_config(None, path) if path.is_dir() else read_yaml_config(path)
    return replace(config, serves_store=not config.models)
