"""Each target without atheris, and the proof that the oracle and the runner can fail."""

import random
import sys

import pytest

import unghost
from fuzz import keys, runner, scanning
from fuzz.oracle import SECRET, Finding, Target, accepts
from fuzz.targets import TARGETS
from unghost.keyring import slots
from unghost.ledger import receipts
from unghost.scan.search import Search

from support.sides import needs_folder

pytestmark = [needs_folder(side, "the inputs are a folder's files") for side in ("data", "keys")]


@pytest.fixture
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("work")


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_on_its_seeds_and_some_mutations(name, tmp_path, work):
    target, draw = TARGETS[name], random.Random(1)
    seeds = target.seeds(tmp_path)
    if name in scanning.TARGETS:  # A seed must get through its decoder, or its mutations test nothing.
        results = [target.run(seed, work) for seed in seeds]
        assert not any(skipped for _, skipped in results)
        assert any(hit.form != "UTF-8" for hits, _ in results for hit in hits)
    else:
        assert sum(accepts(target, seed, work) for seed in seeds)
    # Mutations are for the fuzzer alone where they reach native code, which could end this process.
    for _ in range(0 if name == "lance" else 5):
        accepts(target, target.mutate(draw.choice(seeds), draw), work)


@pytest.mark.parametrize(("error", "raised"), [(KeyError(), KeyError), (unghost.InvalidInput(SECRET), Finding)])
def test_a_foreign_exception_or_a_quoted_value_is_a_finding(error, raised, work):
    def run(data, folder):
        raise error

    with pytest.raises(raised):
        accepts(Target(run, None, None), b"", work)


def test_a_scanner_that_misses_plain_bytes_is_a_finding(monkeypatch, work):
    monkeypatch.setattr(Search, "stream", lambda *arguments: None)
    with pytest.raises(Finding, match="Plain bytes"):
        scanning.redis_file(b"REDIS0010?" + SECRET.encode(), work)


def test_a_receipt_that_verifies_with_another_count_is_a_finding(monkeypatch, tmp_path):
    forged = TARGETS["receipt"].seeds(tmp_path)[0].replace(b'"count": 1', b'"count": 2')
    assert not accepts(TARGETS["receipt"], forged, tmp_path)
    monkeypatch.setattr(receipts, "_compare", lambda shown, signed: None)
    with pytest.raises(Finding, match="signed fields"):
        accepts(TARGETS["receipt"], forged, tmp_path)


def test_a_damaged_slot_that_reads_as_destroyed_is_a_finding(monkeypatch, work):
    monkeypatch.setattr(slots, "is_whole", lambda raw, number: True)
    with pytest.raises(Finding, match="No damaged slot"):
        keys.slot(b"\x03".ljust(slots.SIZE, b"\0"), work)


@pytest.mark.parametrize(
    ("ending", "code"), [("print('Done 1234 runs in 3 second(s)')", 0), ("raise SystemExit(77)", 1), ("pass", 1)]
)
def test_the_runner_fails_unless_the_engine_finishes(monkeypatch, capsys, work, ending, code):
    monkeypatch.setattr(runner, "FINDINGS", work)
    monkeypatch.setattr(runner, "ENGINE", [sys.executable, "-c", f"import sys; print('#1234', sys.argv); {ending}"])
    assert runner.main(["3", "policy"]) == code
    assert "1,234" in capsys.readouterr().out
    assert all(flag in (work / "policy.log").read_text() for flag in ("-max_total_time=3", *runner.LIMITS))


@pytest.mark.parametrize("arguments", [["0"], ["3", "no-such-target"]])
def test_the_runner_refuses_what_would_run_nothing_or_never_end(arguments):
    assert runner.main(arguments) == 2
