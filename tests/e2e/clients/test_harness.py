"""The real lm-evaluation-harness gives a served model the scores that it gives transformers."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from support.models import CACHE, SMALL, building, run_ovswap
from support.precision import IN_F32

import ovswap

RELEASE = "0.4.13"
SCRIPT = Path(__file__).with_name("harness") / "evaluate_tasks.py"


def harness_python():
    """An environment of its own, which borrows torch and transformers from this one."""
    folder = CACHE / f"lm-eval-{RELEASE.replace('.', '-')}"
    paths = sysconfig.get_paths("venv", {"base": folder, "platbase": folder})
    python = Path(paths["scripts"], "python")
    with building(folder):
        if not (folder / "done").exists():
            venv.create(folder, clear=True, symlinks=sys.platform != "win32")
            ours = [each for each in sys.path if each.endswith("site-packages")]
            Path(paths["purelib"], "borrowed.pth").write_text("\n".join(ours))
            wanted = f"lm-eval[api]=={RELEASE}", f"huggingface-hub=={version('huggingface-hub')}"
            subprocess.run(
                [python, "-m", "pip", "install", "-q", "--no-compile", *wanted], check=True
            )
            (folder / "done").touch()
    return python


def scores(results, task):
    return np.array(
        [each[0] if isinstance(each, list) else each for each in results[task]["answers"]]
    )


@pytest.mark.skipif("OVSWAP_SLOW_TESTS" not in os.environ, reason="installs the harness")
@pytest.mark.timeout(1800)
def test_the_harness_scores_a_served_model_as_it_scores_transformers(serve, small, home):
    pulled = run_ovswap(home, "pull", SMALL, "--weight-format", "fp16")
    assert pulled.returncode == 0, pulled.stderr
    fp16 = {"path": pulled.stdout.strip()}
    # By default a CPU that has bf16 computes in it, and that rounding would hide a small fault.
    in_f32 = fp16 | {"properties": IN_F32}
    models = {"f32": in_f32, "fp16": fp16, "int8": {"path": small}}
    server = serve(config={"models": models})
    command = [harness_python(), SCRIPT, home / "results.json", SMALL, server.url, *models]
    source = {"PYTHONPATH": str(Path(ovswap.__file__).parents[1])}
    subprocess.run(command, cwd=home, env=os.environ | source, check=True)
    results = json.loads((home / "results.json").read_text())
    theirs = results["transformers"]
    for name, own in results.items():
        for task in "plain_choice", "chat_choice", "rolling":
            errors = np.abs(scores(own, task) - scores(theirs, task))
            print(name, task, own[task]["metric"], "errors", errors.mean(), errors.max())
        print(name, own["generation"])
    for name, tolerance in {"f32": 0.05, "fp16": 0.5, "int8": 1.5}.items():
        ours = results[name]
        for task in "plain_choice", "chat_choice":
            assert scores(ours, task) == pytest.approx(scores(theirs, task), abs=tolerance)
            assert ours[task]["metric"] == theirs[task]["metric"]
        assert ours["rolling"]["metric"] == pytest.approx(theirs["rolling"]["metric"], rel=0.01)
    assert results["f32"]["generation"] == theirs["generation"]
