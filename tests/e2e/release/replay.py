"""Run a release's fixed set, and reduce what comes back to what must not change."""

import json
import re
import shutil
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from e2e.release.keys import names_in
from google.protobuf import json_format
from ruamel.yaml import YAML
from support.clients import triton_grpc
from support.models import run_ovswap
from support.server import Server

from ovswap import __version__
from ovswap.bench.ports import free_port

# Only their presence is compared. They vary by the run or the machine, or are prose for people.
_VARYING = re.compile(
    r"created(_at)?|completed_at|pid|.*_(bytes|seconds)|load_phases|pools|engine_reason|"
    r"message|error|error_message|cached_tokens|cache_read_input_tokens|commit|build_date"
)
_GENERATED_ID = re.compile(r"\b(chatcmpl|cmpl|resp|msg|rerank)[-_][0-9a-zA-Z]{8,}")
_STREAMED_TEXT = ("content", "text", "delta", "text_output")


class Release:
    """One release's folder: its files, cases, answers and archive of stored data."""

    def __init__(self, version):
        self.folder = Path(__file__).parent / version
        self.archive = self.folder / "stored.tar.xz"
        self.answers_file = self.folder / "answers.json"
        self.cases = YAML(typ="safe", pure=True).load(self.folder / "cases.yaml")

    def unpack(self, home):
        """Make `home` as the release would have left it on this machine."""
        shutil.copytree(self.folder / "files", home, dirs_exist_ok=True)
        with tarfile.open(self.archive) as archive:
            archive.extractall(home, filter="data")
        for file in home.glob("cache/**/*"):  # Old files would have expired.
            file.touch()
        rename(home, names_in(home, self.cases["stored"]["loads"]))

    def command_answers(self, home):
        return [_run(home, line, _environment()) for line in self.cases["commands"]]

    def flag_answers(self, home):
        def flags(command):
            text = run_ovswap(home, *command.split(), "--help").stdout
            return dict.fromkeys(sorted(re.findall(r"(?<=  |/ |, )--[a-z-]+", text)), True)

        with ThreadPoolExecutor(2) as threads:
            found = threads.map(flags, self.cases["flags"])
            return [
                {"case": command, "flags": each}
                for command, each in zip(self.cases["flags"], found, strict=True)
            ]

    def server_answers(self, home, name):
        case = self.cases["servers"][name]
        environment = _environment()
        with start(home, case, environment=environment) as server:
            answers = [_send(server, home, request) for request in case["requests"]]
        text = json.dumps(answers)
        for variable in "FIRST_PORT", "SECOND_PORT":
            text = re.sub(rf"(?<=[: ]){environment[variable]}(?=[\" ])", variable, text)
        return json.loads(text)


def rename(home, names):
    """Replace each of these names, in the store's and the cache's folders and records."""
    for file in (*home.glob("cache/measurements.json"), *home.glob("models/*/*/ovswap.json")):
        text = original = file.read_text(encoding="utf-8")
        for old, new in names.items():
            text = text.replace(old, new)
        if text != original:
            file.write_text(text, encoding="utf-8")
    for folder in (*home.glob("cache/*/*/*"), *home.glob("models/converted/*")):
        folder.rename(folder.with_name(names.get(folder.name, folder.name)))


def start(home, case, *more, environment=None):
    server = Server(home, *case["arguments"].split(), *more, environment=environment, cwd=home)
    if key := case.get("key"):
        server.http.headers["Authorization"] = f"Bearer {key}"
    return server


def continue_prompt(server, model, prompt):
    body = {"model": model, "prompt": prompt, "max_tokens": 8, "temperature": 0}
    return server.http.post("/v1/completions", json=body).raise_for_status().json()


def differences(expected, actual, where=""):
    """An answer may gain fields, but not lose or change one."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            if key in actual:
                yield from differences(value, actual[key], f"{where}.{key}")
            else:
                yield f"{where}.{key} is missing"
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            yield from differences(*pair, f"{where}[{index}]")
    elif isinstance(expected, float) and isinstance(actual, float):
        if not abs(expected - actual) < 0.02:  # CPUs round differently.
            yield f"{where} is {actual}, not {expected}"
    elif where.endswith(".bytes") and isinstance(expected, int) and isinstance(actual, int):
        if abs(expected - actual) > 512:  # A stored model's record holds its source's path.
            yield f"{where} is {actual}, not {expected}"
    elif where.endswith(".disk_bytes"):
        # A model that is asked for while it parks may or may not have finished its spill.
        if {expected, actual} - {0, "varies"}:
            yield f"{where} is {actual!r}, not a size"
    elif re.fullmatch(r"list .*\.output\[\d+\]", where):  # A table may gain columns on its right.
        if actual.split()[: len(expected.split())] != expected.split():
            yield f"{where} is {actual!r}, which does not begin with {expected!r}"
    elif expected != actual and not (where.endswith(".version") and actual == __version__):
        yield f"{where} is {actual!r}, not {expected!r}"


def _environment():
    ports = {"FIRST_PORT": str(free_port()), "SECOND_PORT": str(free_port())}
    return {"PYTHON": Path(sys.executable).as_posix(), "HF_HUB_OFFLINE": "1", **ports}


def _run(home, line, environment):
    result = run_ovswap(home, *line.split(), cwd=home, **environment)
    output = result.stdout
    for variable in "FIRST_PORT", "SECOND_PORT":
        output = re.sub(rf"\b{environment.get(variable, variable)}\b", variable, output)
    output = json.loads(output) if "--json" in line else output.splitlines()
    return {"case": line, "status": result.returncode, "output": _steady(output, home)}


def _send(server, home, request):
    ((line, body),) = request.items() if isinstance(request, dict) else [(request, None)]
    verb, target = line.split(" ", 1)
    if verb == "ovswap":
        return _run(home, target, {"OVSWAP_LISTEN": f"127.0.0.1:{server.port}"})
    if verb == "gRPC":
        return {"case": line, "body": _call(server, target, body)}
    reply = server.http.request(verb, target, json=body)
    kind = reply.headers.get("Content-Type", "").partition(";")[0]
    if target == "/metrics":
        content = dict.fromkeys(re.findall(r"(?m)^# TYPE (ov.*)", reply.text), True)
    elif target == "/openapi.json":
        routes = reply.json()["paths"].items()
        content = {re.sub("{.*?}", "{}", path): dict.fromkeys(each, True) for path, each in routes}
    elif kind == "text/event-stream":
        content = _stream_summary(reply.text)
    else:
        content = reply.json() if kind == "application/json" else reply.text
    return {"case": line, "status": reply.status_code, "type": kind, "body": _steady(content, home)}


def _call(server, method, fields):
    request = json_format.ParseDict(fields, getattr(triton_grpc.service_pb2, f"{method}Request")())
    key = [("authorization", server.http.headers["Authorization"])]
    options = [("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", options) as channel:
        call = getattr(triton_grpc.service_pb2_grpc.GRPCInferenceServiceStub(channel), method)
        return json_format.MessageToDict(call(request, metadata=key, wait_for_ready=True))


def _stream_summary(stream):
    """Where a stream is cut into events depends on timing, so this leaves that out."""
    lines = re.findall(r"(?m)^data: (.*)", stream)
    leaves = [leaf for line in lines if line != "[DONE]" for leaf in _leaves(json.loads(line))]
    return {
        "events": list(dict.fromkeys(re.findall(r"(?m)^event: (?!ping)(.*)", stream))),
        "fields": {".".join(path): True for path, _ in leaves},
        "joined": "".join(str(v) for path, v in leaves if path[-1] in _STREAMED_TEXT and v),
        "done": lines[-1] == "[DONE]",
    }


def _leaves(value, path=()):
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _leaves(each, (*path, key))
    elif isinstance(value, list):
        for each in value:
            yield from _leaves(each, path)
    else:
        yield path, value


def _steady(value, home, key=""):
    """Without what differs between runs and machines."""
    has_fields = key in ("message", "error") and isinstance(value, dict)
    if value and _VARYING.fullmatch(key) and not has_fields:
        return "varies"
    if isinstance(value, dict):
        return {name: _steady(each, home, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_steady(each, home) for each in value]
    if not isinstance(value, str):
        return value
    value = value.replace(str(home), "HOME").replace(Path(sys.executable).as_posix(), "PYTHON")
    value = re.sub(r"(?<=converted.)[0-9a-f]{16}", "DIGEST", value)
    return _GENERATED_ID.sub(r"\1-ID", value.replace("\\", "/") if "HOME" in value else value)
