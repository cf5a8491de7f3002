"""Where a Redis server keeps deleted values, and the purge of each place.

Its files can be read only if it runs on this machine. Its command logs and its replication backlog are in memory.
The backlog holds recent writes, and is sent to any client that asks to resume from there.
"""

import os
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from unghost import extras
from unghost.backends.redis.node import Node, wait
from unghost.errors import BackendError
from unghost.scan.model import Source

_SETTINGS = ("dir", "dbfilename", "appendfilename", "appenddirname", "logfile", "save")
# A child that writes a snapshot or a log, or a replica that receives one. The last number is the process id.
_TEMPORARY = re.compile(r"temp-(?:rewriteaof-(?:bg-)?|\d+\.)?(\d{1,9})\.(?:rdb|aof)")
# Opened as it stands, such a name for the server's log would be our own output.
_DESCRIPTOR = re.compile(r"|/dev/stdout|(?P<error>/dev/stderr)|/(?:dev|proc/self)/fd/(?P<number>\d+)")

# A guard's own checks would put back the name that it looks for. These commands carry no value.
_OWN_READS = (b"TYPE", b"EXISTS", b"SCAN")

_BACKLOG_SIZE = "repl-backlog-size"
_SMALLEST_BACKLOG = 16 << 10
_HEADROOM = 512 << 10  # For the filler, which is also in the request, the backlog and the log's buffer.


@dataclass(frozen=True)
class Files:
    snapshot: list[Path]
    append_only: list[Path]
    temporary: dict[Path, int]  # With the id of the process that wrote each.
    log: list[Path]  # A crash report quotes the command that was running.


def sources(node: Node) -> list[Source] | None:
    files = _files(node, _settings(node))
    if files is None or (commands := _logged_commands(node)) is None:
        return None
    return [*files.snapshot, *files.append_only, *files.temporary, *files.log, *commands]


def own_folder(node: Node) -> tuple[Path | None, list[str]]:
    """Return the server's folder if it is on this machine, and the names that its data has or will have there."""
    settings = _settings(node)
    if not settings or not settings["dir"] or not _works_in(node, folder := Path(settings["dir"])):
        return None, []
    names = (settings["dbfilename"], settings["appenddirname"], settings["appendfilename"] or "appendonly.aof")
    return folder, list(filter(None, names))


def purge(node: Node, deadline: float) -> None:
    """Rewrite what the server keeps, and start no file that it would not have written itself."""
    settings, info = _settings(node), node.info()
    files = _files(node, settings)
    if info.get("aof_enabled") == "1" or (files and files.append_only):
        node.rewrite("BGREWRITEAOF", deadline)
    # Where the files cannot be seen, a replica is taken to have kept the snapshot that it was first sent.
    has_snapshot = bool(files.snapshot) if files else info["role"] != "master"
    if has_snapshot or not settings or settings["save"]:
        node.rewrite("BGSAVE", deadline)
    for path, writer in files.temporary.items() if files else ():
        if not extras.require("psutil", "redis").pid_exists(writer):
            path.unlink(missing_ok=True)
    for command, *kind in _command_logs(node):
        node.call_if_allowed(command, "RESET", *kind)


def clear_backlog(primary: Node, replicas: Sequence[Node], offset: int, deadline: float) -> None:
    """Drop all up to `offset` from each node's replication backlog.

    A node that refuses CONFIG is passed over: its files cannot be checked either, so nothing will be called erased.
    """
    nodes = [node for node in (primary, *replicas) if node.call_if_allowed("CONFIG", "GET", _BACKLOG_SIZE)]

    def cleared() -> bool:
        holding = [node for node in nodes if not _trim(node, offset)]
        if holding:
            _push_filler(primary, replicas, deadline)
        return not holding

    wait(cleared, deadline, "the replication backlog to move on")


def _settings(node: Node) -> dict[str, str] | None:
    settings = {}
    for name in _SETTINGS:  # One at a time, as Redis 6 needs.
        reply = node.call_if_allowed("CONFIG", "GET", name)
        if reply is None:
            return None
        settings[name] = os.fsdecode(reply[1]) if reply else ""
    return settings


def _files(node: Node, settings: dict[str, str] | None) -> Files | None:
    if not settings or not settings["dir"] or not _works_in(node, folder := Path(settings["dir"])):
        return None
    try:
        top, parts = _listed(folder), _listed(folder / settings["appenddirname"]) if settings["appenddirname"] else []
    except OSError:
        return None
    # Older servers do not tell the name, so it is taken from the ending.
    stem = settings["appendfilename"]
    part = re.compile(rf"(temp-)?{re.escape(stem)}(\.\d+\.(base|incr)\.(rdb|aof)|\.incr|\.manifest)?")
    log = _log(node, folder, settings["logfile"])
    return Files(
        snapshot=[path for path in top if path.name == settings["dbfilename"]],
        append_only=[path for path in (*top, *parts) if (part.fullmatch(path.name) if stem else _is_log(path))],
        temporary={path: int(match[1]) for path in top if (match := _TEMPORARY.fullmatch(path.name))},
        log=[log] if os.path.isfile(log) else [],
    )


def _log(node: Node, folder: Path, name: str) -> Path:
    """Return the path of the server's log.

    Without a name it goes to standard output, which may have been redirected to a file.
    """
    if not (stream := _DESCRIPTOR.fullmatch(name)):
        return folder / name
    number = stream["number"] or (2 if stream["error"] else 1)
    return Path(os.path.realpath(f"/proc/{node.info('server')['process_id']}/fd/{number}"))


def _is_log(path: Path) -> bool:
    return path.suffix == ".aof" and not _TEMPORARY.fullmatch(path.name)


def _listed(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.is_file())
    except FileNotFoundError:
        return []


def _works_in(node: Node, folder: Path) -> bool:
    """Whether the other end of our connection is a process on this machine, and this is its working folder.

    A loopback address shows neither: it can be a tunnel or a container, whose paths only look like ours.
    """
    psutil = extras.require("psutil", "redis")
    client = re.search(rb"\baddr=\S*:(\d+) ", node.call_if_allowed("CLIENT", "INFO") or b"")
    pid = node.info("server").get("process_id")
    if not client or not pid:
        return False
    try:
        process = psutil.Process(int(pid))
        peers = {connection.raddr.port for connection in process.net_connections("tcp") if connection.raddr}
        # On Linux the link leads to the folder itself, even where a container has another name for it.
        link = Path(f"/proc/{pid}/cwd")
        return int(client[1]) in peers and folder.samefile(link if link.is_symlink() else process.cwd())
    except (psutil.Error, OSError):
        return False


def _command_logs(node: Node) -> list[tuple[str, ...]]:
    """List the server's logs of commands: the slow log, and the two that Valkey 8.1 added."""
    more = node.call_if_allowed("CONFIG", "GET", "commandlog-request-larger-than")
    return [("SLOWLOG",), *(("COMMANDLOG", kind) for kind in ("large-request", "large-reply") if more)]


def _logged_commands(node: Node) -> list[bytes] | None:
    """Return the arguments in each log of commands, or None if we may not read one.

    The logs are in memory, but a client can ask for the start of each argument.
    """
    logs = [node.call_if_allowed(command, "GET", -1, *kind) for command, *kind in _command_logs(node)]
    if None in logs:
        return None
    commands = ([entry[3] for entry in log if entry[3][0].upper() not in _OWN_READS] for log in logs)
    return [b"\0".join(argument for command in log for argument in command) for log in commands if log]


def _trim(node: Node, offset: int) -> bool:
    """Shrink the backlog until it starts after `offset`, and return whether that succeeded.

    Shrinking drops the oldest blocks, a few at a time. The size is set back in the same transaction, so that the
    setting is never lost.
    """
    previous = None
    while (first := _first_offset(node)) is not None and first <= offset:
        if first == previous:
            return False
        previous, size = first, node.call("CONFIG", "GET", _BACKLOG_SIZE)[1]
        if not node.atomically(
            ("CONFIG", "SET", _BACKLOG_SIZE, _SMALLEST_BACKLOG), ("CONFIG", "SET", _BACKLOG_SIZE, size)
        ):
            raise BackendError(f"{node.name} refused CONFIG SET, so its replication backlog cannot be cleared.")
    return True


def _push_filler(primary: Node, replicas: Sequence[Node], deadline: float) -> None:
    """Push filler through the backlog, since even the smallest one keeps the newest bytes.

    Its key is set and deleted in one transaction, so no client can ever read it.
    """
    if _would_evict(primary):
        raise BackendError(f"{primary.name} is so full that the purge would evict keys. Raise maxmemory for it.")
    key = f"unghost-purge:{secrets.token_hex(16)}"
    if not primary.atomically(("SET", key, bytes(3 * _SMALLEST_BACKLOG)), ("DEL", key)):
        raise BackendError(f"{primary.name} refused a write, so its replication backlog cannot be cleared.")
    info = primary.info("replication")
    for node in replicas:
        applied = partial(node.has_applied, info["master_replid"], int(info["master_repl_offset"]))
        wait(applied, deadline, f"the replica {node.name} to catch up")


def _would_evict(node: Node) -> bool:
    info = node.info("memory")
    limit, used = int(info.get("maxmemory", 0)), int(info.get("used_memory", 0))
    return bool(limit) and info.get("maxmemory_policy") != "noeviction" and limit - used < _HEADROOM


def _first_offset(node: Node) -> int | None:
    info = node.info("replication")
    return int(info["repl_backlog_first_byte_offset"]) if info["repl_backlog_active"] == "1" else None
