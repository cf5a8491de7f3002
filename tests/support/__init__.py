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


def contents(memory, namespace=()):
    return {"/".join((*record.namespace, record.key)): record.value for record in memory.records(namespace)}


def copy_of(folder):
    """A copy beside the home, as a backup tool would take it."""
    return shutil.copytree(folder, folder.parent.parent / f"{folder.name}-copy-{next(_numbers)}")


def put_back(copy, folder):
    shutil.rmtree(folder)
    shutil.copytree(copy, folder)


def all_bytes(folder):
    return b"\n".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def sql(home, statement, *arguments):
    with closing(sqlite3.connect(home / "data" / "memory.db", isolation_level=None)) as db:
        return db.execute(statement, arguments).fetchall()


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def flip(path, offset):
    overwrite(path, offset, bytes([path.read_bytes()[offset] ^ 1]))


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
