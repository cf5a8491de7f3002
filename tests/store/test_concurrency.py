import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import unghost

from support import contents, copy_of, exit_code, posix_only, problems, start_child
from support.sides import address, needs_folder

ROUNDS = 25


def elsewhere(home, code):
    script = f"import sys, unghost; m = unghost.open(sys.argv[1], keys=sys.argv[2]); {code}"
    subprocess.run([sys.executable, "-c", script, *address(home)], check=True)


def churn(memory, worker):
    """Writes and forgets of its own, and a shared counter that loses no update."""
    for number in range(ROUNDS):
        name = f"{worker}-{number}"
        memory.write("k", name, namespace=("shared", name), subjects=[name])
        assert memory.read("k", namespace=("shared", name)) == name
        if number % 2:
            assert memory.forget_subject(name).status == "erased"
            assert memory.read("k", namespace=("shared", name)) is None
        while True:
            counter = memory.get("counter")
            with suppress(unghost.VersionConflict):
                memory.write("counter", counter.value + 1, if_version=counter.ref.version)
                break


def check_churned(memory):
    kept = [f"{worker}-{number}" for worker in range(4) for number in range(0, ROUNDS, 2)]
    assert sorted(contents(memory, "shared").values()) == sorted(kept)
    assert (memory.read("counter"), len(memory.receipts()), problems(memory)) == (4 * ROUNDS, 4 * (ROUNDS // 2), [])


def test_threads_share_a_memory(memory):
    memory.write("counter", 0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda worker: churn(memory, worker), range(4)))
    check_churned(memory)


@posix_only
def test_forked_processes_share_a_home_but_no_lease(memory):
    memory.write("counter", 0)
    children = [start_child(lambda worker=worker: churn(memory, worker)) for worker in range(3)]
    churn(memory, 3)
    assert [exit_code(child) for child in children] == [0, 0, 0]
    check_churned(memory)


@posix_only
def test_processes_that_make_a_home_at_once_get_the_same_one(home):
    children = [start_child(lambda n=n: unghost.open(home).write(str(n), n)) for n in range(6)]
    assert [exit_code(child) for child in children] == [0] * 6
    with unghost.open(home) as memory:
        assert contents(memory) == {str(n): n for n in range(6)}


@pytest.mark.parametrize("forget", ["forget('k', namespace='a')", "forget_namespace('a')", "forget_subject('alice')"])
def test_stale_cache(home, memory, forget):
    memory.write("k", "secret", namespace="a", subjects=["alice"])
    memory.write("k", "bystander", namespace="b")
    assert (memory.read("k", namespace="a"), len(memory.records())) == ("secret", 2)
    elsewhere(home, f"m.{forget}")
    assert (memory.read("k", namespace="a"), contents(memory)) == (None, {"b/k": "bystander"})
    elsewhere(home, "m.write('k', 'new', namespace='a', subjects=['alice'])")
    assert memory.read("k", namespace="a") == "new"


def test_a_write_never_uses_a_key_that_another_process_destroyed(home, memory):
    memory.write("k", 1, namespace="a", subjects=["alice"])
    elsewhere(home, "m.forget_namespace('a'); m.forget_subject('alice')")
    memory.write("k", 2, namespace="a", subjects=["alice"])
    elsewhere(home, "assert m.read('k', namespace='a') == 2; m.forget_subject('alice', block=True)")
    with pytest.raises(unghost.WriteRefused):
        memory.write("k", 3, namespace="a", subjects=["alice"])


@pytest.mark.parametrize(("forget", "name"), [("forget_namespace", "a"), ("forget_subject", "alice")])
def test_a_write_never_uses_a_key_that_its_own_process_destroyed(home, memory, forget, name):
    for value in (1, 2):  # The second finds the keys of the first, and keeps them at hand.
        memory.write("k", value, namespace="a", subjects=["alice"])
    getattr(memory, forget)(name)
    memory.write("k", 3, namespace="a", subjects=["alice"])
    elsewhere(home, "assert m.read('k', namespace='a') == 3")


def test_a_reader_does_not_wait_for_an_import(home, memory):
    memory.write("k", "before")

    class Source(io.BytesIO):
        def readinto(self, buffer):
            with unghost.open(home) as other:
                seen.append(other.read("k"))
            return super().readinto(buffer)

    seen = []
    memory.import_file(Source(b'{"key": "k", "value": "after"}'))
    assert (set(seen), memory.read("k")) == ({"before"}, "after")


@needs_folder("data", "SQLite's log")
def test_copying_the_data_from_inside_the_process_loses_no_later_write(home, memory):
    """Closing any handle on the file drops SQLite's POSIX locks, which tell others to leave the log."""
    memory.write("a", 1)
    copy_of(home / "data")
    elsewhere(home, "m.write('b', 2); m.close()")
    assert sys.platform != "linux" or (home / "data/memory.db-wal").exists()
    memory.write("c", 3)
    elsewhere(home, "assert [record.value for record in m.records()] == [1, 2, 3]")
    assert contents(memory) == {"a": 1, "b": 2, "c": 3}


@needs_folder("data", "SQLite's log")
def test_closing_folds_the_log_into_the_database(home, memory):
    with unghost.open(home) as second:
        second.write("a", 1)
    memory.close()
    assert [path.name for path in (home / "data").iterdir()] == ["memory.db"]
