"""Give an embedder the files that its export left behind, from its original."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from ovswap.config.names import is_hub_id
from ovswap.errors import OvswapError
from ovswap.model_files.sentence_layers import LAYER_FOLDER, LAYER_WEIGHTS
from ovswap.store.files import read_optional_text
from ovswap.store.progress import print_status
from ovswap.store.sentence_files import CARD_FILE, POOLING_FILE, SENTENCE_FILES
from ovswap.store.tasks import detect_task

if TYPE_CHECKING:
    from ovswap.store.hub import HubModel

_ORIGINAL_LINK = re.compile(
    r"Original model:\W*\[[^\]\n]*\]\(https://huggingface\.co/([\w.-]+/[\w.-]+)"
)


def lacks_embedder_files(folder: Path, model_id: str = "") -> bool:
    """Whether `fetch_embedder_files` has anything to look for. It reads only small files."""
    is_export = all((folder / name).is_file() for name in (CARD_FILE, "openvino_model.xml"))
    try:
        lacks_pooling = is_export and not (folder / POOLING_FILE).exists()
        return lacks_pooling and detect_task(folder, model_id) == "embeddings"
    except OvswapError:
        return False


def fetch_embedder_files(folder: Path, model_id: str) -> list[str]:
    """Gives the names that it wrote. A failure only warns, since a config can set the pooling."""
    written: list[str] = []
    try:
        if not lacks_embedder_files(folder, model_id):
            return []
        if (original := _original_of(folder, model_id)) is None:
            return []
        from ovswap.store import hub

        model = hub.look_up(original)
        wanted = [*filter(_is_layer_file, model.files), *SENTENCE_FILES]
        names = [n for n in wanted if n in model.files and not (folder / n).exists()]
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as fetched:
            hub.download_files(model, names, Path(fetched))
            for name in names:
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.move(Path(fetched, name), folder / name)
                written.append(name)
        if POOLING_FILE in written:
            print_status(f"{model_id} takes its pooling and prompts from {original}")
    except (OvswapError, OSError) as error:
        print_status(f"The pooling of {model_id} could not be fetched from its original: {error}")
    return written


def keep_card(folder: Path, source: Path, model: "HubModel | None") -> None:
    """Put a converted embedder's card beside it, since only that may tell of its prefixes."""
    from ovswap.store import hub

    if not (folder / POOLING_FILE).exists():
        return
    try:
        if (source / CARD_FILE).is_file():
            shutil.copyfile(source / CARD_FILE, folder / CARD_FILE)
        elif model and CARD_FILE in model.files:
            hub.download_files(model, [CARD_FILE], folder)
    except (OvswapError, OSError) as error:
        print_status(f"Its card, which may say that it needs prompts, was not kept: {error}")


def _is_layer_file(path: str) -> bool:
    folder, _, name = path.partition("/")
    is_read = name in ("config.json", LAYER_WEIGHTS) and path not in SENTENCE_FILES
    return is_read and LAYER_FOLDER.fullmatch(folder) is not None


def _original_of(folder: Path, model_id: str) -> str | None:
    """The model that the card says this is a copy of. A fine-tune may pool unlike its base."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    card = read_optional_text(folder / CARD_FILE) or ""
    if link := _ORIGINAL_LINK.search(card):
        return link[1] if is_hub_id(link[1]) else None
    header = re.match(r"\s*---\r?\n(.*?)\n---", card, re.DOTALL)
    try:
        fields = YAML(typ="safe", pure=True).load(header[1]) if header else None
    except (YAMLError, ValueError, RecursionError):
        return None
    if not isinstance(fields, dict):
        return None
    base = fields.get("base_model")
    base = base[0] if isinstance(base, list) and len(base) == 1 else base
    if not (isinstance(base, str) and is_hub_id(base)):
        return None
    name = re.escape(base.rpartition("/")[2])
    copy_name = rf".*/{name}([-_.](ov|openvino|ir|cw|(int|fp|bf)\d+))*"
    is_copy = fields.get("base_model_relation") == "quantized"
    return base if is_copy or re.fullmatch(copy_name, model_id, re.IGNORECASE) else None
