"""Calling back before each write and sync. SQLite's are reached through its VFS."""

import _sqlite3
import ctypes
import errno
import os
import shutil
import sqlite3
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_void_p

import pytest

from unghost import disk

_OPEN = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_int, c_void_p)
_WRITE = CFUNCTYPE(c_int, c_void_p, c_void_p, c_int, c_int64)
_SYNC = CFUNCTYPE(c_int, c_void_p, c_int)
# In words, within sqlite3_vfs and sqlite3_io_methods on a 64-bit machine.
_OPEN_AT, _WRITE_AT, _SYNC_AT, _METHODS = 5, 3, 5, 19
_CREATE, _LOG = 0x4, 0x800 | 0x80000

_watchers, _tables, _files = [], {}, {}


def _words(address):
    return ctypes.cast(address, POINTER(c_void_p))


def _told(method, file, failure, *arguments):
    try:
        for watcher in _watchers if file in _files else ():
            getattr(watcher, method)(_files[file][0], *arguments)
    except OSError as error:
        return sqlite3.SQLITE_FULL if error.errno == errno.ENOSPC else failure
    return 0


def _hooked(table):
    """It is kept for good, since a connection may outlive the watching."""
    real_write, real_sync = _WRITE(_words(table)[_WRITE_AT]), _SYNC(_words(table)[_SYNC_AT])

    @_WRITE
    def write(file, data, size, at):
        return _told("write", file, sqlite3.SQLITE_IOERR_WRITE, at, size) or real_write(file, data, size, at)

    @_SYNC
    def sync(file, flags):
        if not _watchers:
            return real_sync(file, flags)
        path, is_new_log = _files[file]
        if not (failed := _told("sync", file, sqlite3.SQLITE_IOERR_FSYNC)):
            _files[file] = path, False
            for watcher in _watchers if is_new_log else ():  # SQLite then syncs the folder too.
                watcher.persist(os.path.dirname(path))
        return failed

    copy = (c_void_p * _METHODS)(*_words(table)[:_METHODS])
    copy[_WRITE_AT], copy[_SYNC_AT] = ctypes.cast(write, c_void_p), ctypes.cast(sync, c_void_p)
    return copy, write, sync


@contextmanager
def watching(watcher):
    """`watcher` has `write(path, at, size)` and `sync(path)`, which may raise OSError. No real sync happens."""
    find = ctypes.CDLL(getattr(_sqlite3, "__file__", None)).sqlite3_vfs_find
    find.restype, find.argtypes = c_void_p, [c_char_p]
    vfs = _words(find(None))
    real_open, real_write = vfs[_OPEN_AT], disk._pwrite

    @_OPEN
    def open_file(self, name, file, flags, out):
        if not (failed := _OPEN(real_open)(self, name, file, flags, out)) and name:
            table = _words(file)[0]
            _words(file)[0] = ctypes.addressof((_tables.get(table) or _tables.setdefault(table, _hooked(table)))[0])
            _files[file] = os.fsdecode(ctypes.string_at(name)), bool(flags & _CREATE and flags & _LOG)
        return failed

    def write(fd, data, at):
        watcher.write(f"/proc/self/fd/{fd}", at, len(data))
        return real_write(fd, data, at)

    def copy(source, target, real=shutil.copyfile, **options):
        if os.path.exists(target):
            watcher.write(target, 0, os.path.getsize(source))
        return real(source, target, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk, "_pwrite", write)
        patch.setattr(shutil, "copyfile", copy)
        for name in ("fsync", "fdatasync"):
            patch.setattr(os, name, lambda fd: watcher.sync(f"/proc/self/fd/{fd}"))
        vfs[_OPEN_AT] = ctypes.cast(open_file, c_void_p)
        _watchers.append(watcher)
        try:
            yield watcher
        finally:
            _watchers.remove(watcher)
            vfs[_OPEN_AT] = real_open
