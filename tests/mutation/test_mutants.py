"""A mutant that was never put in would pass for one that no test notices."""

import pytest

import unghost
from unghost.keyring import mirrors
from unghost.rules import verdict

from .mutants import install, loaded_functions, mutants
from support import ROOT, exit_code, posix_only, start_child

SOURCE = ROOT / "src"


@posix_only
@pytest.mark.parametrize(
    ("module", "change"),
    [
        (verdict, "if scope is Scope.ERASURE => False"),
        (mirrors, "without super().destroy(to_destroy, reached)"),
        (mirrors, "without super().label(start, kind, tags)"),
    ],
)
def test_a_mutant_changes_what_the_store_does(tmp_path, module, change):
    path = SOURCE / f"{module.__name__.replace('.', '/')}.py"
    [mutant] = [each for each in mutants(path) if each.change == change]

    def outcome(name):
        verdict.judge.cache_clear()
        with unghost.open(tmp_path / name) as memory:
            memory.write("k", 1)
            return memory.forget("k").status, memory._home.read(lambda sides: sides.keyring.slot(0).label is None)

    def mutated():
        install(mutant, loaded_functions())
        assert outcome("mutated") != ("erased", False)

    assert (outcome("plain"), exit_code(start_child(mutated))) == (("erased", False), 0)
