"""`ovswap bench --only device` on a simulated Lunar Lake, where every case applies."""

import json

import pytest
from e2e.gpu import models, rig
from support import faults
from support.models import linked_copy, run_ovswap, scratch_folder

pytestmark = pytest.mark.long

FAULTS = """
import json, os, pathlib, sys
marks, arguments = pathlib.Path(__file__).parent, sys.orig_argv

def watch(event, details):
    if event == "import" and details[0].partition(".")[0] in ("torch", "optimum"):
        (marks / "heavy-import").write_text(f"{details[0]} in {arguments}")
sys.addaudithook(watch)

if "bench" in arguments:  # However busy this machine is, every step has to run.
    from ovswap.bench.device import run
    run._BUDGET_SECONDS = 10_000

if "serve" in arguments:
    # The simulated GPU's timings are noise. The first server that parks finds that it pays,
    # and the second that it does not.
    from unittest import mock
    config = json.loads(pathlib.Path(arguments[arguments.index("--config") + 1]).read_text())
    verdict = "a wake was too slow" if (marks / "has-parked").exists() else None
    mock.patch("ovswap.scheduler.wake_judge.WakeRecord.problem", verdict).start()
    if config["parkDevices"]:
        (marks / "has-parked").touch()

if "pipelines" in arguments:  # Plain OpenVINO fails after its switch, and tells too much.
    import openvino_genai
    class Pipeline(openvino_genai.LLMPipeline):
        def __init__(self, folder, *others, **properties):
            super().__init__(folder, *others, **properties)
            self.places = f"{folder} and {properties['CACHE_DIR']}"
        def generate(self, prompts, config):
            if config.max_new_tokens > 1:
                raise RuntimeError(f"no memory for {prompts[0]} with {self.places}")
            return super().generate(prompts, config)
    openvino_genai.LLMPipeline = Pipeline
"""


@pytest.mark.timeout(1200)
def test_the_report_says_what_happened_and_nothing_private():
    with scratch_folder() as folder:
        home, model = folder / "Zoë Müller's home", folder / "my secret model"
        linked_copy(models.int4_decoder(), model)
        (home / "cache").mkdir(parents=True)
        (home / "cache/wakes.json").write_text("the owner's verdicts")
        variables = rig.environment() | faults.injected(folder, FAULTS)
        arguments = "bench", model, "--only", "device", "--rounds", 1, "--quick"
        result = run_ovswap(home, *arguments, cwd=folder, GPU_RIG_LUNAR_LAKE="1", **variables)
        file = folder / "ovswap-device-report.json"
        assert str(file) in result.stdout, result.stderr
        report = json.loads(file.read_text())
        assert list((home / "cache").iterdir()) == [home / "cache/wakes.json"]
        assert (home / "cache/wakes.json").read_text() == "the owner's verdicts"
        assert not (mark := folder / "faults/heavy-import").exists(), mark.read_text()

    assert (result.returncode, list(report["failures"])) == (1, ["plain"])
    assert "no memory for <prompt> with <path> and <path>" in report["failures"]["plain"]
    text = json.dumps(report, ensure_ascii=False).replace('\\"', "").replace("tokens/s", "")
    for private in "/", "\\", "Zoë", "secret", "fine title", "Once upon":
        assert private not in text

    assert report["version"] == 1 and report["is_finished"]
    assert report["device"]["kind"] == "integrated GPU"
    assert "v20.4.4" in report["device"]["architecture"] and report["device"]["driver"]
    assert [model["architecture"] for model in report["models"].values()] == ["llama", "llama"]
    assert report["models"]["first"]["precision"] == "u4"

    trial = report["self_tests"].pop("zero_copy")
    assert trial["zero_copy_step_seconds"] > 0 and trial["copying_step_seconds"] > 0
    assert [test["result"] for test in report["self_tests"].values()] == ["passed"] * 3

    cases = report["cases"]
    switches = {name: case["switches"][0] for name, case in cases.items()}
    assert {name: (cases[name]["engine"], each["way"]) for name, each in switches.items()} == {
        "plain": (None, "load"),
        "unloading": ("paged", "load"),
        "parking": ("paged", "wake"),
        "rested": ("paged", "load"),
        "stateful": ("stateful", "load"),
        "zero_copy": ("stateful", "load without a copy"),
    }
    assert cases["parking"]["parking_problem"] is None
    assert cases["rested"]["parking_problem"] == "a wake was too slow"
    assert switches["parking"]["parked_working_set_bytes"] > 0
    assert {"compile", "first_inference"} <= switches["unloading"]["phases"].keys()
    del switches["plain"]
    assert {each["same_text_share"] for each in switches.values()} == {1}

    figures = {figure["measure"]: figure for figure in report["figures"]}
    assert figures["Switch by parking"]["baseline"]
    assert figures["ovswap's own share of a cached switch"]["target"] == 0.15
    assert "Switch by parking, after 5 s" not in figures
    assert "Fell back to unloading" in result.stdout
