"""The state machine, briefly. `make soak` runs it for a million steps."""

from contextlib import nullcontext

import pytest

import unghost
from unghost.keyring.file import FileKeyring
from unghost.store import key_scan
from unghost.store.erasure import holds, lineage, redact
from unghost.store.sql.tables import Tables

from support import posix_only
from support.model import machine
from support.model.plain import Name
from support.model.running import run
from support.sides import needs_folder, on_server

pytestmark = posix_only


@pytest.mark.parametrize("seed", range(2))
def test_the_store_does_what_the_model_does(home, seed):
    run(home.parent, seed, 2 if on_server("data") or on_server("keys") else 12, shrink=False)


def test_the_machine_makes_every_call():
    with open(machine.__file__) as file:
        source = file.read()
    calls = [name for name in dir(unghost.Memory) if not name.startswith("_")]
    assert [name for name in calls if f"self.memory.{name}" not in source] == []


def keep_a_copy_of_each_key(real):
    def destroy(self, doomed, reached=None):
        doomed = list(doomed)
        for key in doomed:
            self.put_raw(self.take(1)[0], self.raw(range(key.ref.slot, key.ref.slot + 1)))
        real(self, doomed, reached)

    return destroy


SABOTAGE = {
    "a key that survives in another slot": (FileKeyring, "destroy", keep_a_copy_of_each_key),
    "no cascade": (lineage, "follow", lambda real: lambda *arguments: []),
    "no strays": (key_scan, "_adopt", lambda real: lambda *arguments: None),
    "no rekeying": (redact.History, "may_have_had", lambda real: lambda *arguments, **options: False),
    "a hold that keeps nothing": (holds.ActiveHolds, "matching", lambda real: lambda *arguments: False),
    "a bystander": (Tables, "tagged", lambda real: lambda self, tag: list(self.all_sealed())[:1] + real(self, tag)),
}


def a_short_life(steps):
    """It meets each sabotage. A random run may not, since Hypothesis also draws on the constants of loaded modules."""
    here, nobody = ("a",), frozenset()
    yield steps.write(here, "x", "alder", nobody, None)
    yield steps.write(here, "y", "birch", nobody, None)
    yield steps.copy_the_data()
    yield steps.write(here, "x", "birch", nobody, None)
    yield steps.forget_mentions(Name("namespace", here, ""), "alder", True)
    yield steps.write(("ab",), "y", "birch", nobody, None, [steps.model.visible()[here, "y"]])
    yield steps.forget(Name("key", here, "y"), False)
    yield steps.hold(Name("key", here, "x"))
    yield steps.forget(Name("key", here, "x"), False)
    yield steps.release(0)
    yield steps.copy_the_data()
    yield steps.write(("ab",), "x", "alder", nobody, None)
    yield steps.forget(Name("key", here, "x"), False)
    yield steps.put_a_copy_back(1, True)
    yield steps.finish_restore(False)
    yield steps.forget(Name("key", ("ab",), "x"), False)


@needs_folder("data", "it is about the machine")
@needs_folder("keys", "it is about the machine")
@pytest.mark.parametrize("fault", [*SABOTAGE, None])
def test_the_machine_finds(home, monkeypatch, fault):
    if fault:
        owner, name, spoil = SABOTAGE[fault]
        monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    steps = machine.Machine(home.parent / "run")
    with pytest.raises(AssertionError) if fault else nullcontext():
        for _ in a_short_life(steps):
            steps.all_is_as_promised()
    steps.teardown()
