"""The server as a Windows service."""

import sys

assert sys.platform == "win32"

import contextlib
import ctypes
import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from ctypes import wintypes
from pathlib import Path

import platformdirs

_STOPPED, _STOP_PENDING, _RUNNING = 1, 3, 4
_STOP, _SHUTDOWN = 1, 5
_OWN_PROCESS = 0x10
_ACCEPTS_STOP_AND_SHUTDOWN = 0x5
_STOP_MILLISECONDS = 100_000

_advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)
_advapi32.RegisterServiceCtrlHandlerW.restype = wintypes.HANDLE
_ServiceMain = ctypes.WINFUNCTYPE(None, wintypes.DWORD, ctypes.c_void_p)
_Handler = ctypes.WINFUNCTYPE(None, wintypes.DWORD)


class _TableEntry(ctypes.Structure):
    _fields_ = (("name", wintypes.LPWSTR), ("main", _ServiceMain))


def define(
    name: str, program: Sequence[str], arguments: Sequence[str], variables: Mapping[str, str]
) -> str:
    # The service's account has folders of its own, where the installer's models are not.
    home = {"OVSWAP_HOME": platformdirs.user_data_dir("ovswap", appauthor=False)}
    options = ["--name", name, "--folder", os.getcwd()]
    for key, value in (home | dict(variables)).items():
        options += ["--variable", f"{key}={value}"] if key != "PATH" else []
    return subprocess.list2cmdline([*program, "service", "run", *options, "--", *arguments])


def install(name: str, definition: str) -> str:
    """Gives what to tell the user."""
    _sc("create", name, "binPath=", definition, "start=", "auto")
    _sc("failure", name, "reset=", "86400", "actions=", "restart/5000")
    _sc("start", name)
    return f"Installed the service {name}. Its log is {name}.log in ovswap's cache folder."


def uninstall(name: str) -> None:
    with contextlib.suppress(OSError):  # It may not be running.
        _sc("stop", name)
    _sc("delete", name)


@contextlib.contextmanager
def running_as_service(name: str, log: Path) -> Iterator[None]:
    """The block runs on the main thread, and a request to stop reaches it as SIGTERM."""
    log.parent.mkdir(parents=True, exist_ok=True)
    sys.stdout = sys.stderr = log.open("a", buffering=1, encoding="utf-8")
    handles: list[wintypes.HANDLE] = []

    def report(state: int) -> None:
        accepted = _ACCEPTS_STOP_AND_SHUTDOWN if state == _RUNNING else 0
        status = (wintypes.DWORD * 7)(_OWN_PROCESS, state, accepted, 0, 0, 0, _STOP_MILLISECONDS)
        for handle in handles:
            _advapi32.SetServiceStatus(handle, status)

    def obey(control: int) -> None:
        if control in (_STOP, _SHUTDOWN):
            report(_STOP_PENDING)
            signal.raise_signal(signal.SIGTERM)

    def register(count: int, arguments: int) -> None:
        handles.append(wintypes.HANDLE(_advapi32.RegisterServiceCtrlHandlerW(name, handler)))
        report(_RUNNING)

    handler = _Handler(obey)
    table = (_TableEntry * 2)(_TableEntry(name, _ServiceMain(register)))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # Until the server has its own handler.
    threading.Thread(
        target=_advapi32.StartServiceCtrlDispatcherW, args=[table], daemon=True
    ).start()
    try:
        yield
    except SystemExit as ending:
        if ending.code:  # Ending without a report makes Windows restart the service.
            raise
    report(_STOPPED)


def _sc(*arguments: str) -> None:
    result = subprocess.run(["sc.exe", *arguments], capture_output=True, check=False)
    if result.returncode:
        said = " ".join(result.stdout.decode("oem", "replace").split())
        hint = "; run this as an administrator" if result.returncode == 5 else ""
        raise OSError(f"sc {arguments[0]} failed: {said}{hint}")
