"""Running a scene on the drive, and judging each image against the same scene run in peace."""

import errno
import os
import random
import shutil
import sys
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import unghost

from support import problems
from support.power import drive, scenes
from support.power.drive import Drive, lay_out
from support.power.hooks import watching
from support.power.scenes import VIEWS, Place, served
from support.reader import slot_offset

SOURCE = Path(unghost.__file__).parent
HIGHEST_MIRROR = 5152
FAILURES = {
    "a full disk": (errno.ENOSPC, True),
    "one I/O error": (errno.EIO, False),
    "a dead disk": (errno.EIO, True),
}
counts = Counter()


class Trial:
    def __init__(self, folder, name):
        self.scene, self.chance = scenes.SCENES[name], random.Random(name)
        self.root, self.aside = folder / "drive", folder / "aside"
        with self._staged() as (place, disk):
            before, self.steps = disk.image(new_names=True, content=None), []
            disk.on_step = lambda kind, path: self.steps.append((kind, sync_site() if kind == "sync" else "")) or True
            self.scene.act(place)
            after = disk.image(new_names=True, content=None)
        self.before = None if self.scene.shuts else self._view(before, served)
        self.after = {view: self._view(after, view) for view in VIEWS}

    @contextmanager
    def _staged(self):
        for folder in (self.root, self.aside):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
        with closing(Drive(self.root)) as disk, watching(disk), closing(Place(self.root, self.aside)) as place:
            if self.scene.filled:
                place.fill()
            self.scene.prepare(place)
            if self.scene.prepare not in (
                scenes.warm,
                scenes.warm_mirror,
                scenes.unsynced_label,
            ):  # Those leave a label unsynced.
                disk.persist_all()
            yield place, disk
            disk.on_step = lambda kind, path: True

    def _view(self, image, view):
        lay_out(image, self.root)
        with closing(Place(self.root, self.aside)) as place:
            return view(place)

    def _cuts(self, disk):
        yield "a power cut", disk.image(new_names=False, content=drive.synced)
        yield "a power cut", disk.image(new_names=True, content=drive.synced)
        yield "a power cut", disk.image(new_names=True, content=drive.only_the_mirror, old_logs=True)
        yield "some sectors", disk.image(new_names=True, content=drive.only_headers)
        for new_names in (False, True):
            yield "some sectors", disk.image(new_names=new_names, content=drive.some_sectors(self.chance))

    def stop_everywhere(self, every=1, skips=lambda number, site: False):
        """Kills come at each sync and at one write in `every`. `skips` says which syncs to leave out."""
        images, syncs = [], []

        def on_step(kind, path):
            if kind == "sync" or self.chance.randrange(every) == 0:
                images.append(("a kill", disk.image(new_names=True, content=None)))
            if kind == "sync":
                images.extend(self._cuts(disk))
                images.append(("a torn slot", disk.image(new_names=True, content=drive.torn_slot(self.chance))))
                syncs.append(sync_site())
            return kind == "write" or not skips(len(syncs) - 1, syncs[-1])

        with self._staged() as (place, disk):
            disk.on_step = on_step
            self.scene.act(place)
            final = list(self._cuts(disk))
        for _, image in _distinct(final):
            self._require_done(image)
        for kind, image in _distinct(images):
            self._require_whole(image)
            counts[kind] += 1

    def fail_everywhere(self, every=1):
        for number, (kind, _) in enumerate(self.steps):
            for failure, (code, lasting) in FAILURES.items():
                if (kind == "sync" and not lasting) or self.chance.randrange(every) == 0:
                    self._fail_at(number, code, lasting)
                    counts["a failed sync" if kind == "sync" and not lasting else failure] += 1

    def _fail_at(self, number, code, lasting):
        """The operation is tried again in the same process, which then forgets something else and loses power."""
        steps = []

        def on_step(kind, path):
            steps.append(kind)
            if len(steps) == number + 1 or (lasting and len(steps) > number):
                raise OSError(code, os.strerror(code))
            return True

        with self._staged() as (place, disk):
            disk.on_step, answer = on_step, unghost.Error
            with suppress(unghost.Error, *[OSError] * self.scene.command):
                answer = self.scene.act(place)
            disk.on_step = lambda kind, path: True
            first = disk.image(new_names=True, content=drive.synced)
            if not (done := _is_done(answer, self.scene)):
                self._finish(place)
            if not self.scene.shuts:
                place.memory.forget("nothing")
            last = disk.image(new_names=True, content=drive.synced)
        self._require_whole(first)
        if done and isinstance(answer, unghost.Receipt):
            assert self._view(first, scenes.stolen) == self.after[scenes.stolen], number
        assert self._view(last, scenes.stolen)[0] == self.after[scenes.stolen][0], number
        assert self._view(last, served) == self.after[served], number

    def _require_done(self, image):
        for view in VIEWS:
            assert self._view(image, view) == self.after[view], view.__name__

    def _require_whole(self, image):
        if len(image.get(Path("mirror/keyring"), b"").strip(b"\0")) > slot_offset(0):
            counted = [raw[HIGHEST_MIRROR] for path, raw in image.items() if path.match("keys/keyring") and raw]
            assert any(counted) or self.scene.shuts, "A mirror has keys, and the keyring does not count it."

        def finish(place):
            self._finish(place)
            assert served(place) == self.after[served]
            assert scenes.stolen(place)[0] == self.after[scenes.stolen][0]  # Before the doctor, who would mend it.
            assert problems(place.memory) == self.after[scenes.audited][-1]

        self._view(image, finish)

    def _finish(self, place):
        """A block is in the keyring before its forget is in the data, so each part is judged by itself."""
        state = None if self.scene.shuts else served(place)
        for part, *wholes in zip(state, self.before, self.after[served], strict=True) if state else ():
            assert part in wholes
        if state == self.before or state != self.after[served]:
            self.scene.act(place)


def _is_done(answer, scene):
    receipts = answer if isinstance(answer, list) else [answer]
    return answer is not unghost.Error and all(getattr(each, "complete", True) for each in receipts)


def _distinct(images):
    return {frozenset(image.items()): (kind, image) for kind, image in reversed(images)}.values()


def sync_site():
    """The line of the source that asks for this sync."""
    frame = sys._getframe()
    while frame := frame.f_back:
        file, name = Path(frame.f_code.co_filename), frame.f_code.co_qualname
        if file.is_relative_to(SOURCE) and name not in _CONDUITS:
            return "SQLite" if file.name == "sqlite.py" else f"{file.relative_to(SOURCE)}:{frame.f_lineno}"
    return ""


_CONDUITS = (
    "_sync",
    "File.sync",
    "sync_path",
    "FileKeyring.sync",
    "FileKeyring.sync_markers",
    "MirroredKeyring.sync",
)
