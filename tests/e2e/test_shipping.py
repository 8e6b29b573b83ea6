"""The base install, from a wheel and from a git URL, outside the checkout."""

import base64
import os
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import families
from support.classifier_inputs import encoded, photograph
from support.models import PICTURE_CLASSIFIER, linked_copy, pulled
from support.server import Server

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]

pytestmark = [pytest.mark.long, pytest.mark.starts_first]


def install(folder, requirement):
    venv.create(folder, symlinks=sys.platform != "win32")
    scripts = folder / ("Scripts" if sys.platform == "win32" else "bin")
    subprocess.run([*PIP, "--python", folder, "install", "--no-compile", requirement], check=True)
    return scripts


@pytest.mark.timeout(1500)  # It makes three installs, one of them with torch.
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_each_install_switches_between_models_and_serves_the_pages(small, home):
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", home, ROOT], check=True)
    (wheel,) = home.glob("ovswap-*.whl")
    sources = {home / "from-wheel": wheel, home / "from-git": f"git+{ROOT.as_uri()}"}
    with ThreadPoolExecutor() as threads:
        installs = list(threads.map(install, sources, sources.values()))
    for file in linked_copy(small, home / "bare").glob("openvino_*tokenizer.*"):
        file.unlink()
    for scripts in installs:
        assert not list(scripts.parent.rglob("site-packages/torch"))
        arguments = "serve", f"a={small}", "bare", "--max-resident", "1", "--grpc-listen", "0"
        with Server(home, *arguments, program=[scripts / "ovswap"], cwd=home) as server:
            assert server.say("a") == server.say("bare") == server.say("a") != ""
            assert server.states()["bare"] != "resident"
            assert "of weights stay in their file" in server.log
            assert "<table>" in server.http.get("/ui").text
            for path in "/ui/app.js", "/docs/swagger-ui-bundle.js":
                assert "javascript" in server.http.get(path).headers["content-type"]
            assert server.http.get("/openapi.json").json()["paths"]
    check_image_processor(installs[0], home)
    check_conversion(installs[0], home)
    check_install_without_a_compiler(installs[1], small, home)


def check_image_processor(scripts, home):
    """The install has the newest transformers, and neither torch nor torchvision."""
    arguments = "serve", f"pictures={pulled(PICTURE_CLASSIFIER)}"
    instances = [base64.b64encode(encoded(photograph("china"))).decode()]
    with Server(home, *arguments, program=[scripts / "ovswap"], cwd=home) as server:
        reply = server.http.post("/v1/models/pictures:predict", json={"instances": instances})
        assert '"palace"' in reply.text


def check_install_without_a_compiler(scripts, small, home):
    command = [*PIP, "--python", scripts.parent, "install", "--no-deps", "--force-reinstall", ROOT]
    subprocess.run(command, env={**os.environ, "CXX": "no-such-compiler"}, check=True)
    with Server(home, "serve", f"a={small}", program=[scripts / "ovswap"], cwd=home) as server:
        assert "Paris" in server.say("a", "What is the capital of France?", max_tokens=12)
        assert "they were not built when ovswap was installed" in server.log


def check_conversion(scripts, home):
    """The install gets a converter of its own, and stays without torch."""
    command = [
        scripts / "ovswap",
        "pull",
        families.original("Phi-3-mini"),
        "--weight-format",
        "fp16",
    ]
    environment = {**os.environ, "OVSWAP_HOME": str(home), "PYTHONUTF8": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr[-3000:]
    assert "GiB" in next(line for line in result.stderr.splitlines() if "Installing" in line)
    assert not list(scripts.parent.rglob("site-packages/torch"))
    model = {"path": result.stdout.strip(), "properties": families.EXACT}
    with Server(home, config={"models": {"phi": model}}, program=[scripts / "ovswap"]) as server:
        expected = families.references("Phi-3-mini")[0]
        assert server.say("phi", expected["messages"][0]["content"]) == expected["text"]
