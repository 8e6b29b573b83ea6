"""The commands that set a Windows service up with the least rights. It runs none of them.

The service gets a virtual account, `NT SERVICE\\NAME`, which has no password and is no
administrator. Whoever can change the service's files therefore gains only that account's rights.
"""

import os
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ovswap.system.service_plan import ServicePlan, outermost

_MODIFY = "(OI)(CI)M"
_READ = "(OI)(CI)RX"
_READ_FILES = "(OI)(NP)RX"
"""The folder and the files that are directly in it."""
_PRIVATE_CACHES = ("compiled", "conversations", "spill")


def account_of(service: str) -> str:
    return f"NT SERVICE\\{service}"


@dataclass(frozen=True)
class Setup:
    """The folders, access rights and commands that install one service."""

    plan: ServicePlan
    home: Path
    open_to_all: Sequence[Path]
    """Folders that every account can read, and whose access even an administrator cannot change."""

    def __post_init__(self) -> None:
        if self.plan.account:
            raise OSError("--user is for Linux; on Windows a service has an account of its own")
        if any("WindowsApps" in path.parts for path in self.plan.folders):
            raise OSError("a service cannot run the Microsoft Store's Python; install python.org's")

    @property
    def writable(self) -> list[Path]:
        """The folders to write to, which have to exist before the commands run."""
        return [self.home, *self._caches, *sorted(self.plan.writable)]

    def grants(self) -> dict[Path, str]:
        """The rights that the account gets on each folder, as icacls writes them."""
        plan = self.plan
        grants = dict.fromkeys([*outermost(self.writable), *self._private_folders()], _MODIFY)
        for folder in outermost(plan.folders):
            if not any(map(folder.is_relative_to, [*grants, *self.open_to_all])):
                grants[folder] = _READ
        covered = [*grants, *self.open_to_all]
        for folder in sorted({plan.working_folder, *(file.parent for file in plan.files)}):
            if not any(map(folder.is_relative_to, covered)):
                grants[folder] = _READ_FILES
        return grants

    def commands(self) -> list[list[str]]:
        """The first creates the service disabled, so that it cannot start until it is set up."""
        name, account = self.plan.name, account_of(self.plan.name)
        program = self._command_line()
        return [
            ["sc.exe", "create", name, "binPath=", program, "obj=", account, "start=", "disabled"],
            # Any service would otherwise have SeImpersonatePrivilege, a known way to LocalSystem.
            ["sc.exe", "privs", name, "SeChangeNotifyPrivilege"],
            ["sc.exe", "failure", name, "reset=", "86400", "actions=", "restart/5000"],
            *(
                ["icacls.exe", str(folder), "/grant", f"{account}:{rights}", "/l", "/q"]
                for folder, rights in self.grants().items()
            ),
            ["sc.exe", "config", name, "start=", "auto"],
            ["sc.exe", "start", name],
        ]

    @property
    def _caches(self) -> list[Path]:
        return [self.home / "cache" / name for name in _PRIVATE_CACHES]

    def _private_folders(self) -> Iterator[Path]:
        """Cache folders that a server made private to its user, and that so inherit no grant."""
        for cache in self._caches:
            for folder, _, _ in os.walk(cache):
                path = Path(folder)
                # Following a junction would open up a folder that is not ours.
                if path.resolve() == self.home.resolve() / path.relative_to(self.home):
                    yield path

    def _command_line(self) -> str:
        plan = self.plan
        options = ["--name", plan.name, "--folder", str(plan.working_folder)]
        for key, value in {**plan.variables, "OVSWAP_HOME": self.home}.items():
            options += ["--variable", f"{key}={value}"] if key != "PATH" else []
        words = [*plan.program, "service", "run", *options, "--", *plan.arguments]
        return subprocess.list2cmdline(words)
