"""The server as a systemd unit: the system's for root, and else the user's own.

The system's runs in a sandbox, under an account of its own.
"""

import grp
import os
import pwd
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from ovswap.system.service_plan import ServicePlan, outermost

assert sys.platform != "win32"

SYSTEM_UNITS = Path("/etc/systemd/system")
_OWN_ACCOUNT = "ovswap"
_STATE_FOLDERS = Path("/var/lib")
_DESCRIPTION = "Description=ovswap, a server for OpenVINO models"
_UNIT = """\
[Unit]
{description}
After=network.target modprobe@drm.service

[Service]
ExecStart={command}
ExecReload=kill -HUP $MAINPID
WorkingDirectory={folder}
Environment={variables}
Restart=on-failure
RestartSec=5
# Only the server is told to stop, so that it can drain its workers first.
KillMode=mixed
TimeoutStopSec=100
# A worker that runs out of memory is replaced; the server goes on.
OOMPolicy=continue

{limits}
[Install]
WantedBy={target}
"""
# MemoryDenyWriteExecute is left out because OpenVINO generates code, and ProcSubset because the
# memory budget comes from /proc/meminfo.
_SANDBOX = """\
NoNewPrivileges=yes
LockPersonality=yes
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK
SystemCallArchitectures=native
SystemCallFilter=@system-service mincore process_madvise
SystemCallErrorNumber=EPERM
"""
_SYSTEM_SANDBOX = """\
ProtectSystem=strict
ProtectHome=tmpfs
PrivateTmp=yes
ProtectProc=invisible
ProtectClock=yes
ProtectControlGroups=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
DevicePolicy=closed
# GPUs and NPUs; then GPUs under WSL, and NVIDIA's and AMD's for the servers that `cmd` runs.
DeviceAllow=char-drm rw
DeviceAllow=char-accel rw
DeviceAllow=/dev/dxg rw
DeviceAllow=char-nvidia* rw
DeviceAllow=char-kfd rw
"""
"""These need namespaces, which a user's own systemd is often not allowed to make."""

_HIDDEN = tuple(map(Path, ("/home", "/root", "/run/user", "/tmp", "/var/tmp")))


def define(plan: ServicePlan) -> str:
    if plan.account and not _is_root():
        raise OSError("only root can choose a service's account")
    program, *arguments = *plan.program, *plan.arguments
    words = [_quoted(program), *(_quoted(each).replace("$", "$$") for each in arguments)]
    return _UNIT.format(
        description=_DESCRIPTION,
        command=" ".join(words),
        folder=str(plan.working_folder).replace("%", "%%").replace("\n", "\\n"),
        variables=" ".join(_quoted(f"{key}={value}") for key, value in plan.variables.items()),
        limits=_SANDBOX + (_system_settings(plan) if _is_root() else ""),
        target="multi-user.target" if _is_root() else "default.target",
    )


def install(plan: ServicePlan) -> str:
    """Install and start the unit. Returns a message for the user."""
    file, definition = _unit_file(plan.name), define(plan)
    _systemctl("daemon-reload")  # Fails before anything is written, where there is no systemd.
    if _is_root():
        _prepare_account(plan)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(definition, encoding="utf-8", errors="surrogateescape")
    for step in ["daemon-reload"], ["enable", file.name], ["restart", file.name]:
        _systemctl(*step)
    if not _is_root():
        return (
            f"Installed {file}. Its log: journalctl --user -u {plan.name}\n"
            "To run it while logged out: loginctl enable-linger"
        )
    return (
        f"Installed {file}. Its log: journalctl -u {plan.name}\n"
        f"It runs as {plan.account or _OWN_ACCOUNT}, and keeps its models in "
        f"{_home_folders(plan)[0] / 'models'}"
    )


def uninstall(name: str) -> None:
    file = _unit_file(name)
    if not file.exists():
        raise OSError(f"{file} does not exist")
    _systemctl("disable", "--now", file.name)
    file.unlink()
    _systemctl("daemon-reload")


def _system_settings(plan: ServicePlan) -> str:
    capabilities = "CAP_NET_BIND_SERVICE" if plan.has_low_port else ""
    # These own /dev/dri and /dev/accel. Naming one that is missing would fail the unit.
    groups = sorted({"render", "video"} & {group.gr_name for group in grp.getgrall()})
    lines = [
        f"User={plan.account or _OWN_ACCOUNT}",
        f"SupplementaryGroups={' '.join(groups)}",
        f"CapabilityBoundingSet={capabilities}",
        f"AmbientCapabilities={capabilities}",
    ]
    if not plan.account:  # Drivers, pip and the hub's library keep their caches under HOME.
        state = _STATE_FOLDERS / plan.name
        lines += [f"StateDirectory={plan.name}", "StateDirectoryMode=0750"]
        lines += [f"Environment=HOME={state}"]
        lines += [] if "OVSWAP_HOME" in plan.variables else [f"Environment=OVSWAP_HOME={state}"]
    writable, readable = _mounts(plan)
    lines += [f"BindPaths={_quoted(str(folder))}" for folder in writable]
    # The dash lets the service start when one of its models has been deleted.
    lines += [f"BindReadOnlyPaths={_quoted(f'-{folder}')}" for folder in readable]
    return _SYSTEM_SANDBOX + "".join(f"{line}\n" for line in lines)


def _home_folders(plan: ServicePlan) -> list[Path]:
    """The service's own folders. The one that holds `models` comes first."""
    chosen = [Path(plan.variables["OVSWAP_HOME"])] if "OVSWAP_HOME" in plan.variables else []
    if not plan.account:
        return chosen or [_STATE_FOLDERS / plan.name]
    home = Path(_passwd_entry(plan.account).pw_dir)
    return [*(chosen or [home / ".local/share/ovswap"]), home / ".cache"]


def _mounts(plan: ServicePlan) -> tuple[list[Path], list[Path]]:
    """The folders to mount for writing, and those to mount for reading."""
    writable = {*plan.writable, *_home_folders(plan)}
    if not plan.account:
        writable.discard(_STATE_FOLDERS / plan.name)  # systemd makes this one.
    read = {plan.working_folder, *plan.folders, *(file.parent for file in plan.files)}
    read = {folder for folder in read if not any(map(folder.is_relative_to, writable))}
    return outermost(writable), _hidden_among(read)


def _hidden_among(folders: Iterable[Path]) -> list[Path]:
    """The folders that ProtectHome or PrivateTmp hides, and that have to be mounted again."""
    return outermost(each for each in folders if any(map(each.is_relative_to, _HIDDEN)))


def _prepare_account(plan: ServicePlan) -> None:
    """Make the account and its folders, and refuse a service that could not use its files."""
    name = plan.account or _OWN_ACCOUNT
    if not plan.account and name not in {entry.pw_name for entry in pwd.getpwall()}:
        options = ["--system", "--user-group", "--no-create-home", "--shell", "/usr/sbin/nologin"]
        _run("useradd", *options, "--home-dir", str(_STATE_FOLDERS / name), name)
    account = _passwd_entry(name)
    writable, readable = _mounts(plan)
    mounted = outermost([*writable, *readable])
    remedy = "or give --user an account that can"
    # A link may lead through a folder that is closed here but not in the sandbox.
    for path in sorted({p.resolve() for p in (plan.working_folder, *plan.folders, *plan.files)}):
        if not _can_access(account, "-r", path, mounted):
            raise OSError(f"the account {name} cannot read {path}; allow or move it, {remedy}")
    for folder in writable:
        for missing in reversed([each for each in (folder, *folder.parents) if not each.exists()]):
            missing.mkdir()
            os.chown(missing, account.pw_uid, account.pw_gid)
        if not _can_access(account, "-w", folder, mounted):
            raise OSError(f"the account {name} cannot write to {folder}; chown -R it, {remedy}")


def _can_access(account: pwd.struct_passwd, access: str, path: Path, mounted: list[Path]) -> bool:
    """Run `test` as the account, ignoring the parent folders that the sandbox replaces."""
    start = next(filter(path.is_relative_to, _hidden_among(mounted)), Path("/"))
    answer = subprocess.run(
        ["/bin/sh", "-c", 'test "$0" "./$1"', access, path.relative_to(start)],
        cwd=start,
        user=account.pw_uid,
        group=account.pw_gid,
        extra_groups=os.getgrouplist(account.pw_name, account.pw_gid),
        check=False,
    )
    return answer.returncode == 0


def _passwd_entry(account: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwnam(account)
    except KeyError:
        raise OSError(f"there is no account {account!r}") from None


def _is_root() -> bool:
    return os.geteuid() == 0


def _unit_file(name: str) -> Path:
    settings = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    folder = SYSTEM_UNITS if _is_root() else settings / "systemd/user"
    file = folder / f"{name}.service"
    if file.exists() and _DESCRIPTION not in file.read_text(errors="replace"):
        raise OSError(f"{file} belongs to something else")
    return file


def _systemctl(*arguments: str) -> None:
    _run("systemctl", *([] if _is_root() else ["--user"]), *arguments)


def _run(*command: str) -> None:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise OSError(f"{' '.join(command)} failed: {' '.join(result.stderr.split())}")


def _quoted(word: str) -> str:
    for plain, escaped in ("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("%", "%%"):
        word = word.replace(plain, escaped)
    return f'"{word}"'
