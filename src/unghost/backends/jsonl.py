"""Logs in JSON lines: a file, or a folder of them. A record is all the lines that have one person's id in a field.

A log is written anew beside itself, and then takes its own place. A writer that had it open would go on writing to
the old one, so that is refused.
"""

import gzip
import os
import re
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import msgspec

from unghost import disk
from unghost.backends import holders, owners, parts
from unghost.backends.urls import Location
from unghost.errors import BackendError, InvalidInput
from unghost.guard.protocol import Name, Namespace, Origin, Part, Refused, Replica, Traces, strings_in, words_in
from unghost.rules.contract import Contract
from unghost.scan import files
from unghost.scan.model import Token

_DRAFT = ".unghost-new"
_GZIP, _BOM = b"\x1f\x8b", b"\xef\xbb\xbf"
_SUFFIXES = re.compile(r"(?:\.(?:jsonl?|ndjson|log|txt|gz|\d+))+\Z")
_LATE_WRITER_SECONDS = 2.0
_OPEN = "A log is open in another program, which would lose what it writes next. Rotate the log or stop the writer."


class _Line(NamedTuple):
    raw: bytes
    value: Any  # None unless it is a JSON object.
    owners: list[str]


class JsonLines:
    name = "JSON lines"
    forms = ("line",)
    contract = Contract(sync_tombstone=True, tombstone_aware_sweeper=True)

    def __init__(self, path: Path, field: str) -> None:
        self.identity, self._path, self._field = f"jsonl://{path}/{field}", path, field
        # By log: how it stood when it was read, and where each person's lines start. No line is kept in memory.
        self._indexes: dict[Path, tuple[tuple[int, ...], dict[str, list[int]]]] = {}

    def read(self, key: str, *, namespace: Namespace = ()) -> Any:
        found = [line.value for line in self._lines_of(key, namespace)]
        return {"lines": found} if found else None

    def write(self, key: str, value: Any, *, namespace: Namespace = ()) -> None:
        raise parts.only_erases()

    def forget(self, key: str, *, namespace: Namespace = ()) -> None:
        self.forget_many([(namespace, key)])

    def forget_many(self, names: Sequence[Name]) -> None:
        """Remove these records' lines, rewriting each log once.

        If one log is refused, the others are still rewritten before that is raised.
        """
        wanted = {parts.split(key, namespace) for namespace, key in names}

        def goes(line: _Line) -> bool:
            return any((each, None) in wanted or (each, _digest(line)) in wanted for each in line.owners)

        people, refusals = {owner for owner, _ in wanted}, []
        for log in (log for log in self._logs() if not people.isdisjoint(self._index(log))):
            try:
                if all(digest is None for _, digest in wanted) or any(map(goes, self._lines(log))):
                    self._rewrite(log, goes)
                if log != self._path and _stem(log) in people and not any(self._lines(log)):
                    log.unlink()  # Its name is all that is left of the person.
            except Refused as refusal:
                refusals.append(refusal)
        if refusals:
            raise refusals[0]

    def canonical(self, key: str, namespace: Namespace) -> Name:
        parts.split(key, namespace)
        return namespace, key

    def keys(self, namespace: Namespace) -> list[Name]:
        if namespace:
            raise parts.no_namespaces()
        return sorted({((), owner) for log in self._logs() for owner in self._index(log)})

    def keys_of(self, subject: str) -> list[Name]:
        return [((), subject)] if any(subject in self._index(log) for log in self._logs()) else []

    def subjects(self) -> list[list[str]]:
        found = {tuple(line.owners) for log in self._logs() for line in self._lines(log)}
        return [list(each) for each in found if each]

    def parts(self, name: Name | None) -> Iterator[Part]:
        if name:
            owner, _ = parts.split(name[1], name[0])
            yield from (_part(owner, line) for line in self._lines_of(name[1], name[0]))
            return
        for log in self._logs():
            path = log.relative_to(self._path) if log.parent.is_relative_to(self._path) else Path(log.name)
            nobodys: Name = ((parts.NOBODY[1],), path.as_posix())
            # A log may be named after a person.
            yield Part(nobodys, nobodys, None, [*path.parent.parts, _stem(log)], ownerless=True)
            for line in self._lines(log):
                if not line.owners:
                    texts = strings_in(line.value or line.raw.decode(errors="replace").strip())
                    yield Part(nobodys, nobodys, line.value, texts, ownerless=True)
                yield from (_part(owner, line) for owner in line.owners)

    def export_records(self, namespace: Namespace) -> Iterator[dict[str, Any]]:
        return ({"key": key, "value": self.read(key), "subjects": [key]} for _, key in self.keys(namespace))

    def traces(self, key: str, namespace: Namespace) -> Traces:
        return Traces(
            [text for text in strings_in(self.read(key, namespace=namespace)) if text not in (key, *namespace)]
        )

    def tokens(self, key: str, namespace: Namespace, subject: str) -> list[Token]:
        return [Token((subject or (namespace[0] if namespace else key),))]

    def live_traces(self) -> Iterator[Traces]:
        """Yield the words of each line that is a JSON object.

        Nothing says whose the other lines are, so what they have is residue.
        """
        return (Traces(words_in(line.value)) for log in self._logs() for line in self._lines(log) if line.value)

    def origin(self) -> Origin:
        """Identify the store by its path alone, since a rewrite gives a log another inode."""
        return Origin(kind="jsonl://", part=f"/{self._field}", address=str(self._path), run=str(self._path))

    def replicas(self) -> list[Replica]:
        return []

    def files(self) -> list[Path]:
        return [self._path, *(draft for draft in [_draft_of(self._path)] if draft.exists())]

    def purge(self) -> None:
        """Remove the drafts of rewrites that were cut short.

        Nothing else can be left, since a forget rewrites the logs.
        """
        drafts = self._path.rglob(f".*{_DRAFT}") if self._path.is_dir() else [_draft_of(self._path)]
        for draft in drafts:
            draft.unlink(missing_ok=True)

    def check_purge(self) -> None:
        for log in self._logs():
            _require_replaceable(log)

    def close(self) -> None:
        self._indexes.clear()

    def _logs(self) -> list[Path]:
        """List every file, each by its real path. A folder that cannot be read is an error, and not an empty one."""

        def fail(error: OSError) -> None:
            raise error

        if not self._path.is_dir():
            return [self._path]
        found = (Path(folder, name) for folder, _, names in os.walk(self._path, onerror=fail) for name in names)
        return sorted({path.resolve() for path in found if path.is_file() and not path.name.endswith(_DRAFT)})

    def _line(self, raw: bytes) -> _Line:
        try:
            value = msgspec.json.decode(raw.removeprefix(_BOM).decode(errors="replace"))
        except (ValueError, RecursionError):
            return _Line(raw, None, [])
        if not isinstance(value, dict):
            return _Line(raw, None, [])
        return _Line(raw, value, [each for each in owners.subjects(_at(value, self._field)) if isinstance(each, str)])

    def _lines(self, log: Path) -> Iterator[_Line]:
        with suppress(FileNotFoundError), log.open("rb") as file:
            yield from map(self._line, _whole_lines(file))

    def _index(self, log: Path) -> dict[str, list[int]]:
        with suppress(FileNotFoundError):
            stamp = files.stamp(log.stat())
            if log not in self._indexes or self._indexes[log][0] != stamp:
                starts: dict[str, list[int]] = {}
                at = 0
                for line in self._lines(log):
                    for owner in line.owners:
                        starts.setdefault(owner, []).append(at)
                    at += len(line.raw)
                self._indexes[log] = stamp, starts
            return self._indexes[log][1]
        return {}

    def _lines_of(self, key: str, namespace: Namespace) -> Iterator[_Line]:
        owner, digest = parts.split(key, namespace)
        for log in self._logs():
            if starts := self._index(log).get(owner):
                with log.open("rb") as file:
                    content = _content(file)
                    for start in starts:
                        content.seek(start)
                        if owner not in (line := self._line(content.readline())).owners:
                            raise BackendError("A log was replaced while it was read.")
                        if digest in (None, _digest(line)):
                            yield line

    def _rewrite(self, log: Path, goes: Callable[[_Line], bool]) -> None:
        _require_replaceable(log)
        draft = _draft_of(log)
        draft.unlink(missing_ok=True)
        try:
            with log.open("rb") as old:
                before = os.fstat(old.fileno())
                with open(draft, "xb", opener=partial(os.open, mode=0o600)) as new:
                    self._copy(old, new, goes)
                    new.flush()
                    _like(before, draft)
                    os.fsync(new.fileno())
                if files.stamp(log.stat()) != files.stamp(before) or holders.has_other_opener(old):
                    raise Refused(_OPEN)
                disk.publish(draft, log)
                self._take_late_lines(old, before.st_size, log, goes)
        except PermissionError:
            raise Refused("A log cannot be replaced by this user with one that has the same owner.") from None
        except EOFError:
            raise Refused("A compressed log is cut short, so it cannot be written anew whole.") from None
        finally:
            draft.unlink(missing_ok=True)

    def _copy(self, old: IO[bytes], new: IO[bytes], goes: Callable[[_Line], bool]) -> None:
        """Copy every line that stays, byte for byte."""
        content = _content(old)
        kept = (raw for raw in content if not goes(self._line(raw)))
        if content is old:
            new.writelines(kept)
            return
        with gzip.GzipFile("", "wb", fileobj=new, mtime=0) as packed:
            packed.writelines(kept)

    def _take_late_lines(self, old: IO[bytes], size: int, log: Path, goes: Callable[[_Line], bool]) -> None:
        """Append to the new log the lines that reached the old one after it was copied, except those that go.

        A program that opens the log for each line may have done so in the instant before it was replaced.
        """
        deadline = time.monotonic() + _LATE_WRITER_SECONDS
        while holders.has_other_opener(old) and time.monotonic() < deadline:
            time.sleep(0.005)
        old.seek(size)
        if late := b"".join(raw for raw in old if not goes(self._line(raw))):
            with log.open("ab") as new:
                new.write(late)


def _part(owner: str, line: _Line) -> Part:
    made, give_or_take = parts.made_at(line.value)
    name, texts = ((owner,), _digest(line)), strings_in(line.value)
    return Part(name, ((), owner), line.value, texts, line.owners, created_at=made, give_or_take=give_or_take)


def _digest(line: _Line) -> str:
    return parts.digest(line.raw.removeprefix(_BOM).strip())


def _at(value: Any, field: str) -> Any:
    """Follow a name with periods. One of its steps may have periods itself, as OpenTelemetry's `user.id` does."""
    if not isinstance(value, dict) or field in value:
        return value.get(field) if isinstance(value, dict) else None
    cuts = (at for at, character in enumerate(field) if character == "." and field[:at] in value)
    return next((found for at in cuts if (found := _at(value[field[:at]], field[at + 1 :])) is not None), None)


def _content(file: IO[bytes]) -> IO[bytes]:
    is_packed = file.read(len(_GZIP)) == _GZIP
    file.seek(0)
    return cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_packed else file


def _whole_lines(file: IO[bytes]) -> Iterator[bytes]:
    with suppress(EOFError, gzip.BadGzipFile):  # The scan reports the damage.
        yield from _content(file)


def _stem(log: Path) -> str:
    return _SUFFIXES.sub("", log.name)


def _draft_of(log: Path) -> Path:
    return log.with_name(f".{log.name}{_DRAFT}")


def _like(status: os.stat_result, draft: Path) -> None:
    """Give a draft the old log's owner, permissions and times. A rotation may go by the time to decide when it goes."""
    if hasattr(os, "chown") and (draft.stat().st_uid, draft.stat().st_gid) != (status.st_uid, status.st_gid):
        os.chown(draft, status.st_uid, status.st_gid)
    draft.chmod(stat.S_IMODE(status.st_mode))
    os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))


def _require_replaceable(log: Path) -> None:
    if log.stat().st_nlink > 1:
        raise Refused("A log has another hard link, which would keep its lines. Remove that link.")
    if not os.access(log.parent, os.W_OK):
        raise Refused("The folder of a log cannot be written by this user.")
    if holders.is_open(log, extra="jsonl"):
        raise Refused(_OPEN)


def connect(location: Location) -> JsonLines:
    location.allow_only(["subject"])
    if not (field := location.option("subject")):
        raise InvalidInput(
            "Name the field that says whose a line is: with `field` in a stores file, or ?subject=FIELD."
        )
    return JsonLines(location.existing_path(), field)
