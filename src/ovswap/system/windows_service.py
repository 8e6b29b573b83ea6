"""The server as a Windows service."""

import sys

assert sys.platform == "win32"

import contextlib
import ctypes
import os
import signal
import subprocess
import threading
import winreg
from collections.abc import Iterator, Sequence
from ctypes import wintypes
from pathlib import Path

import platformdirs

from ovswap.system.service_plan import ServicePlan
from ovswap.system.windows_account import Setup, account_of

_STOPPED, _STOP_PENDING, _RUNNING = 1, 3, 4
_STOP, _SHUTDOWN = 1, 5
_OWN_PROCESS = 0x10
_ACCEPTS_STOP_AND_SHUTDOWN = 0x5
_STOP_MILLISECONDS = 100_000
_SETTINGS = r"SYSTEM\CurrentControlSet\Services\{}\Parameters"
_GRANTED = "GrantedFoldersV1"
_HINTS = {5: "; run this as an administrator", 1073: "; first run: ovswap service uninstall"}

_advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)
_advapi32.RegisterServiceCtrlHandlerW.restype = wintypes.HANDLE
_ServiceMain = ctypes.WINFUNCTYPE(None, wintypes.DWORD, ctypes.c_void_p)
_Handler = ctypes.WINFUNCTYPE(None, wintypes.DWORD)


class _TableEntry(ctypes.Structure):
    _fields_ = (("name", wintypes.LPWSTR), ("main", _ServiceMain))


def define(plan: ServicePlan) -> str:
    return "\n".join(map(subprocess.list2cmdline, _setup_of(plan).commands()))


def install(plan: ServicePlan) -> str:
    """Install and start the service. Returns a message for the user."""
    setup = _setup_of(plan)
    for folder in setup.writable:
        folder.mkdir(parents=True, exist_ok=True)
    create, *others = setup.commands()
    _run(create)
    try:
        with winreg.CreateKey(winreg.HKEY_LOCAL_MACHINE, _SETTINGS.format(plan.name)) as key:
            granted = list(map(str, setup.grants()))
            winreg.SetValueEx(key, _GRANTED, 0, winreg.REG_MULTI_SZ, granted)
        for command in others:
            _run(command)
    except BaseException:
        uninstall(plan.name)
        raise
    return (
        f"Installed the service {plan.name}, which runs as {account_of(plan.name)}. "
        f"Its log is {setup.home / 'cache' / plan.name}.log"
    )


def uninstall(name: str) -> None:
    with contextlib.suppress(OSError):  # It may not be running.
        _run(["sc.exe", "stop", name])
    granted: list[str] = []
    with (
        contextlib.suppress(FileNotFoundError),
        winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _SETTINGS.format(name)) as key,
    ):
        granted, _ = winreg.QueryValueEx(key, _GRANTED)
    for folder in granted:  # First, since the account's name ends with the service.
        with contextlib.suppress(OSError):  # The folder may be gone.
            _run(["icacls.exe", folder, "/remove:g", account_of(name), "/l", "/q"])
    _run(["sc.exe", "delete", name])


def _setup_of(plan: ServicePlan) -> Setup:
    # The service's account has folders of its own, where the installer's models are not.
    home = plan.variables.get("OVSWAP_HOME") or platformdirs.user_data_dir("ovswap", False)
    shared = map(os.environ.get, ("ProgramFiles", "ProgramFiles(x86)", "SystemRoot"))
    return Setup(plan, Path(home), open_to_all=[Path(each) for each in shared if each])


@contextlib.contextmanager
def running_as_service(name: str, log: Path) -> Iterator[None]:
    """Report to the service manager during the `with`. A request to stop arrives as SIGTERM."""
    log.parent.mkdir(parents=True, exist_ok=True)
    sys.stdout = sys.stderr = log.open("a", buffering=1, encoding="utf-8")
    handles: list[wintypes.HANDLE] = []

    def report(state: int) -> None:
        accepted = _ACCEPTS_STOP_AND_SHUTDOWN if state == _RUNNING else 0
        status = (wintypes.DWORD * 7)(_OWN_PROCESS, state, accepted, 0, 0, 0, _STOP_MILLISECONDS)
        for handle in handles:
            _advapi32.SetServiceStatus(handle, status)

    def handle_control(control: int) -> None:
        if control in (_STOP, _SHUTDOWN):
            report(_STOP_PENDING)
            signal.raise_signal(signal.SIGTERM)

    def register(count: int, arguments: int) -> None:
        handles.append(wintypes.HANDLE(_advapi32.RegisterServiceCtrlHandlerW(name, handler)))
        report(_RUNNING)

    handler = _Handler(handle_control)
    table = (_TableEntry * 2)(_TableEntry(name, _ServiceMain(register)))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # Until the server has its own handler.
    dispatch = _advapi32.StartServiceCtrlDispatcherW
    threading.Thread(target=dispatch, args=[table], daemon=True).start()
    try:
        yield
    except SystemExit as error:
        if error.code:  # Ending without a report makes Windows restart the service.
            raise
    report(_STOPPED)


def _run(command: Sequence[str]) -> None:
    # By its full path, or Windows would first look in the current folder.
    program = Path(os.environ["SYSTEMROOT"], "System32", command[0])
    result = subprocess.run([program, *command[1:]], capture_output=True, check=False)
    if result.returncode:
        output = " ".join((result.stderr + result.stdout).decode("oem", "replace").split())
        hint = _HINTS.get(result.returncode, "")
        raise OSError(f"{' '.join(command[:2])} failed: {output}{hint}")
