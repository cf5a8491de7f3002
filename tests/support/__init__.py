"""Helpers that the tests share."""

import itertools
import os
import shutil
import sqlite3
import sys
import traceback
from contextlib import closing
from pathlib import Path

import pytest

import unghost

from .reader import pages, slot_offset
from .sides import await_labels, await_trust, files, remote

ROOT = Path(__file__).parents[2]
DAY = 86400

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, or replacing a file that is open")

_numbers = itertools.count()


class Clock:
    def __init__(self, now=1_800_000_000.0):
        self.now = now

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds


def codes(judged):
    return sorted(signal.code for signal in judged.signals)


def cautions(judged):
    return {caution.code: caution.count for caution in judged.cautions}


def contents(memory, namespace=()):
    return {"/".join((*record.namespace, record.key)): record.value for record in memory.records(namespace)}


def copy_of(folder):
    """A copy beside the home, as a backup tool would take it."""
    copy = folder.parent.parent / f"{folder.name}-copy-{next(_numbers)}"
    if not (place := remote(folder)):
        return shutil.copytree(folder, copy)
    if folder.name == "keys":
        await_labels()
    copy.mkdir(parents=True)
    for name, content in place.dump().items():
        (copy / name).write_bytes(content)
    return copy


def put_back(copy, folder):
    await_labels()
    if place := remote(folder):
        place.load(files(copy))
        if folder.name == "keys":
            await_trust()
    else:
        shutil.rmtree(folder, ignore_errors=not folder.exists())
        shutil.copytree(copy, folder)


def lose(folder):
    await_labels()
    place.remove() if (place := remote(folder)) else shutil.rmtree(folder)


def clone(home, target):
    if home.exists():
        shutil.copytree(home, target)
    for side in ("data", "keys"):
        if remote(home / side) and files(home / side):
            put_back(home / side, target / side)


def all_bytes(folder):
    """With Vault's pages also as the bytes that their base64 stands for."""
    found = files(folder)
    return b"\n".join([*found.values(), *(raw for _, raw in pages(found))])


def exists(home):
    return home.exists() or bool(files(home))


def set_policy(home, text):
    """A database has a place for it only once there is a home."""
    raw = text.encode() if isinstance(text, str) else text
    if schema := remote(home / "data"):
        if not schema.sql("SELECT to_regclass('policy')")[0][0]:
            unghost.open(home).close()
        schema.sql("UPDATE policy SET text = ?", raw.decode())
    else:
        home.mkdir(exist_ok=True)
        (home / "unghost.toml").write_bytes(raw)


def sql(home, statement, *arguments):
    if schema := remote(home / "data"):
        return schema.sql(statement, *arguments)
    with closing(sqlite3.connect(home / "data" / "memory.db", isolation_level=None)) as db:
        return db.execute(statement, arguments).fetchall()


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def flip(path, offset, bit=0):
    overwrite(path, offset, bytes([path.read_bytes()[offset] ^ 1 << bit]))


def slot_of(home, number):
    if secrets := remote(home / "keys"):
        await_labels()
        return secrets.slot(number)
    return (home / "keys/keyring").read_bytes()[slot_offset(number) : slot_offset(number + 1)]


def put_slot(home, number, content):
    if secrets := remote(home / "keys"):
        await_labels()
        secrets.put_slot(number, content)
    else:
        overwrite(home / "keys/keyring", slot_offset(number), content)


def damage_slot(home, number):
    """One bit of its key."""
    raw = slot_of(home, number)
    put_slot(home, number, raw[:9] + bytes([raw[9] ^ 1]) + raw[10:])


def everything_in(error):
    """All that a crash reporter could take from an exception and those chained to it."""
    return f"{error!r} {error.args!r} {everything_in(error.__context__)}" if error else ""


def problems(memory):
    return [finding.check for finding in memory.doctor() if not finding.ok]


def start_child(work):
    """Fork, and run `work` there."""
    if pid := os.fork():
        return pid
    try:
        work()
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
