"""Set up .venv beside this file, then serve two small models or run the tests.

python run.py serve [OPTION ...]
python run.py test [unit | e2e | all] [PYTEST OPTION ...]
python run.py setup
"""

import hashlib
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = str(ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
COMMANDS = {
    "serve": ("convert", ["-m", "ovswap", "serve", *MODELS, "--max-resident", "1"]),
    "test": ("convert,dev,ray", ["-m", "pytest"]),
    "setup": ("convert,dev,ray", ["-m", "ovswap", "--version"]),
}


def install(extras: str) -> None:
    files = [ROOT / "pyproject.toml", ROOT / "constraints.txt", *sorted(ROOT.glob("native/**/*.*"))]
    inputs = b"".join(file.read_bytes() for file in files)
    stamp = ENVIRONMENT / f"installed-{extras}-{hashlib.sha256(inputs).hexdigest()[:12]}"
    if stamp.exists():
        return
    print(f"Installing ovswap[{extras}] in {ENVIRONMENT}; the first time takes a few minutes.")
    pip = [PYTHON, "-m", "pip"]
    if not Path(PYTHON).exists() or subprocess.call([*pip, "--version"]):
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    if subprocess.call([*pip, "install", "-c", "constraints.txt", "-e", f".[{extras}]"], cwd=ROOT):
        sys.exit("The installation failed; see pip's message above.")
    for earlier in ENVIRONMENT.glob("installed-*"):
        if not earlier.name.endswith(stamp.name[-12:]):  # Its kernels have just been replaced.
            earlier.unlink()
    stamp.touch()


def pytest_options(options: list[str]) -> list[str]:
    if options[:1] == ["all"]:
        os.environ.setdefault("OVSWAP_FUZZ_SCALE", "5")
        return options[1:]
    if options[:1] in (["unit"], ["e2e"]):
        options = [f"tests/{options[0]}", *options[1:]]
    return ["-m", "not long", *options]


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("ovswap needs Python 3.11 or later.")
    extras, arguments = COMMANDS[sys.argv[1]]
    install(extras)
    options = sys.argv[2:]
    if sys.argv[1] == "test":
        os.chdir(ROOT)
        options = pytest_options(options)
    command = [PYTHON, *arguments, *options]
    sys.stdout.flush()
    if os.name != "nt":
        os.execv(PYTHON, command)
    signal.signal(signal.SIGINT, lambda *_: None)  # The child gets Ctrl-C too, and drains.
    sys.exit(subprocess.call(command))


if __name__ == "__main__":
    main()
