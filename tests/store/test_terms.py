"""Which scope, owner and deadline a forget gets, where namespaces have their own."""

import pytest

from support import DAY, set_policy, sql

POLICY = """
owner = "privacy"
[namespaces.cache]
scope = "visibility"
[namespaces.users]
owner = "people"
deadline = "2d"
"""


@pytest.fixture(autouse=True)
def filled(memory, home):
    set_policy(home, POLICY)
    memory.write("k", 1, namespace="cache", subjects=["alice", "bob"])
    memory.write("k", 2, namespace="users", subjects=["bob"])


@pytest.mark.parametrize(
    ("forget", "status"),
    [
        (lambda memory: memory.forget("k", namespace="cache"), "hidden"),
        (lambda memory: memory.forget_namespace("cache"), "hidden"),
        (lambda memory: memory.forget_subject("alice"), "hidden"),
        (lambda memory: memory.forget_mentions("1", namespace="cache", allow_short=True), "hidden"),
        (lambda memory: memory.forget("k", namespace="users"), "erased"),
        (lambda memory: memory.forget_subject("bob"), "erased"),
    ],
)
def test_the_strictest_scope_of_its_records_decides(memory, forget, status):
    assert forget(memory).status == status


def test_a_record_that_does_not_open_counts_as_the_roots(memory, home):
    sql(home, "UPDATE records SET sealed = ?", b"\1")
    assert memory.forget_subject("alice").status == "erased"


def test_also_beside_one_that_does(memory, home):
    sql(home, "UPDATE records SET sealed = ?", b"\1")
    memory.write("whole", 3, namespace="cache", subjects=["alice"])
    assert memory.forget_subject("alice").status == "erased"


def test_a_key_that_is_called_like_a_namespace_does_not_get_its_terms(memory, clock):
    memory.write("users", 3)
    memory.hold(key="users"), memory.hold(namespace="users")
    memory.forget("users"), memory.forget_namespace("users")
    assert [(case.owner, case.deadline) for case in memory.cases()] == [
        ("privacy", None),
        ("people", clock() + 2 * DAY),
    ]
