"""A real home, put back as it was before each input."""

import shutil
from contextlib import suppress
from functools import cache

import unghost
from unghost.store.key_admin import mirrors

from .oracle import SECRET, require


def opened(folder):
    return unghost.open(folder / "home", clock=lambda: 1_800_000_000.0)


@cache
def _files(folder, mirrored):
    with opened(folder) as memory:
        memory.write("kept", SECRET, namespace="a", subjects=["bob"])
        memory.write_many([("gone", SECRET), ("next", SECRET)])
        memory.forget("gone")
        if mirrored:
            mirrors.add(memory._home, folder / "mirror")
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def reset(folder, mirrored=False):
    """Returns the folder of the keys."""
    files = _files(folder, mirrored)
    known = {*files, *(parent for file in files for parent in file.parents)}
    for path in set(folder.rglob("*")) - known:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    for path, content in files.items():
        path.write_bytes(content)
    return folder / "home" / "keys"


def use(folder, forged=False):
    """What a user would do. Damage may refuse any step. Only a forger, who repairs checksums, can change an answer."""
    with opened(folder) as memory:
        with suppress(unghost.Error):
            require(memory.read("kept", namespace="a") == SECRET or forged, "Damage is never taken for a forget.")
        with suppress(unghost.Error):
            require(memory.read("gone") is None, "What was forgotten stays so.")
        with suppress(unghost.Error):
            memory.write("new", 1)
        with suppress(unghost.Error):
            require(memory.forget("next").count == 1 or forged, "A forget finds its record.")
        memory.doctor()
