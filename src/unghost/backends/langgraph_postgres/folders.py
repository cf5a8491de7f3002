"""Finding a server's files on this machine, and other servers that run here."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from unghost.backends.langgraph_postgres.node import Node
from unghost.backends.langgraph_postgres.options import Address, driver

_PID_FILE = "postmaster.pid"
_PROCESSES = Path("/proc")


def data_folder(node: Node, declared: Sequence[Path]) -> Path | None:
    """A folder is the server's if it has the very lock file that the server sees. A copy has another change time."""
    try:
        ((path, content, changed),) = node.rows(
            "SELECT current_setting('data_directory'), pg_read_binary_file(%s),"
            " extract(epoch FROM (pg_stat_file(%s)).change)::bigint",
            _PID_FILE,
            _PID_FILE,
        )
    except driver().errors.InsufficientPrivilege:
        return None
    for folder in (Path(path), *declared):
        with suppress(OSError):
            if (folder / _PID_FILE).read_bytes() == content and int((folder / _PID_FILE).stat().st_ctime) == changed:
                return folder.resolve()
    return None


def files(node: Node, declared: Sequence[Path]) -> list[Path] | None:
    """The data folder, and the WAL, tablespaces and logs that are outside it. None unless all of them are here."""
    folder = data_folder(node, declared)
    if folder is None:
        return None
    parts = [folder / "pg_wal", *(folder / "pg_tblspc").iterdir()]
    if node.setting("logging_collector") == "on":
        parts.append(folder / node.setting("log_directory"))
    outside = [part.resolve() for part in parts if not part.resolve().is_relative_to(folder)]
    if folder != Path(node.setting("data_directory")).resolve():
        return None if outside else [folder]  # Paths in a container mean something else here.
    outside += [log for log in _standard_error(folder) if not log.is_relative_to(folder)]
    return [folder, *outside] if all(part.exists() for part in outside) else None


def _standard_error(folder: Path) -> Iterator[Path]:
    """The log of a server without a collector. A failed statement's text goes there."""
    with suppress(OSError):
        process = _PROCESSES / (folder / _PID_FILE).read_text().partition("\n")[0]
        log = Path(os.readlink(process / "fd" / "2"))
        if (process / "cwd").samefile(folder) and log.is_file():
            yield log


def local_standbys(system: int, owner: int) -> Iterator[Address]:
    """Where this cluster's standbys on this machine listen. Only the owner's count, as they will get the password."""
    for process in _PROCESSES.glob("[0-9]*"):
        with suppress(OSError, ValueError, IndexError):
            if process.stat().st_uid != owner or b"walreceiver" not in (process / "cmdline").read_bytes():
                continue
            folder = process / "cwd"
            with (folder / "global" / "pg_control").open("rb") as control:
                if int.from_bytes(control.read(8), "little") != system:
                    continue
            port, sockets, host = (folder / _PID_FILE).read_text().split("\n")[3:6]
            # A process in a container has its own ports, and the same number here is somebody else's.
            if (process / "ns" / "net").samefile(_PROCESSES / "self" / "ns" / "net"):
                yield {"*": "localhost", "0.0.0.0": "127.0.0.1", "::": "::1", "": sockets}.get(host, host), int(port)
