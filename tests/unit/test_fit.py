import pytest

from ovswap.store.fit import check_fit
from ovswap.store.hub import HubModel


@pytest.mark.parametrize(
    ("known", "download"),
    [
        ({"sizes": {"model.safetensors": 3 << 20}}, "3 MiB"),
        ({"parameters": {"BF16": 1 << 20}}, "2 MiB"),
        ({"parameters": {"F32": 1 << 20, "U8": 1 << 20}}, "5 MiB"),
    ],
)
def test_the_download_is_sized_by_the_files_or_else_by_the_parameters(
    known, download, tmp_path, capsys
):
    check_fit(HubModel("org/name", None, ["model.safetensors"], **known), "int8", tmp_path, "")
    assert f"{download} to download" in capsys.readouterr().err
