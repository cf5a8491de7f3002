import pytest

import unghost
from unghost.report import write
from unghost.testing import FakeClock

from support import set_policy
from support.estate import estate
from support.journal_store import Journaled

POLICY = """
owner = "privacy@example.com"
deadline = "30d"

[namespaces.drafts]
scope = "visibility"

[namespaces.billing]
owner = "finance@example.com"
deadline = "2d"
"""


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def memory(home, clock):
    unghost.open(home, clock=clock).close()
    set_policy(home, POLICY)
    with unghost.open(home, clock=clock) as opened:
        yield opened


@pytest.fixture
def guard(memory, home, clock, tmp_path):
    """On a store that keeps what was deleted until it is purged."""
    with unghost.Guard(Journaled(tmp_path / "store"), home=home, backups=[], clock=clock) as opened:
        yield opened


@pytest.fixture
def made(memory, tmp_path):
    return lambda: write(memory, tmp_path / "report.html")


@pytest.fixture
def lived_in(memory, guard, clock):
    """One request of each outcome, an expiry and a shadow. Every name and value has `zq` in it."""
    for person, count in (("zq-ann", 3), ("zq-bob", 2)):
        notes = [(f"zq-key{n}", "zq-value") for n in range(count)]
        memory.write_many(notes, namespace=f"zq-users/{person}", subjects=[person])
    memory.write("zq-draft", "zq-value", namespace="drafts")
    memory.write_many([(f"zq-turn{n}", "zq-value") for n in range(7)], ttl="1d")
    memory.write("zq-late", "zq-value", ttl="35d")
    guard.write("zq-address", "12 zq-Alder Lane, Denver")
    guard.forget("zq-address", reference="T-open")
    clock.sleep(20 * 86400)
    memory.sweep()
    memory.hold(subject="zq-bob", reference="LEGAL-1")
    memory.forget_subject("zq-ann", reference="T-erased")
    memory.forget_subject("zq-bob", reference="T-held")
    memory.forget("zq-draft", namespace="drafts", reference="T-hidden")
    memory.forget_subject("zq-nobody", reference="T-absent")
    clock.sleep(20 * 86400)
    return memory


@pytest.fixture
def across(memory, clock, tmp_path):
    """One erased request for a table, a folder of logs and the home."""
    with estate(tmp_path, ("tickets", "traces")) as stores:
        stores.fill("zq-cat", "zq-dan")
        memory.write("zq-note", "zq-value", subjects=["zq-cat"])
        assert stores.forget("zq-cat", clock, reference="T-across").status == "erased"
        yield stores
