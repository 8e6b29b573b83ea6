"""What `ovswap doctor` and `ovswap prune` count."""

import huggingface_hub.constants
import pytest

from ovswap.store.disk_use import ORIGINALS, disk_use
from ovswap.store.records import write_record


@pytest.mark.parametrize(
    "folders",
    [
        ["org/name"],
        ["org/name@Q4_K_M", "org/name@Q8_0"],
        ["org/name", "org/name+fp16+1a2b3c4"],
        ["org/name", "org/my model", "three/levels/deep"],
    ],
)
def test_an_original_is_counted_once_whatever_its_copies_are_called(tmp_path, monkeypatch, folders):
    monkeypatch.setenv("OVSWAP_HOME", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    (original := tmp_path / "hub/models--org--name").mkdir(parents=True)
    (original / "weights").write_bytes(bytes(100))
    for folder in folders:
        write_record(tmp_path / "models" / folder, {})
    assert disk_use()[ORIGINALS].size == 100
