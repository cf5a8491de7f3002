"""Finding the user's id in a record that moves in, for its subject and its namespace."""

import pytest

import unghost

from support.stores import langgraph_sqlite


class Lines:
    def __init__(self, *lines):
        self.lines = [{"namespace": namespace, "key": key, "value": value} for namespace, key, value in lines]

    def export_records(self, namespace):
        return self.lines

    read = write = forget = export_records


def places(memory):
    return {(*record.namespace, record.key): record.subjects for record in memory.records()}


@pytest.mark.parametrize(
    ("id_from", "line", "place"),
    [
        ("field=user", ("notes", "k", {"user": "a/b"}), ("users", "a/b", "notes", "k")),
        ("field=about.user", ((), "k", {"about": {"user": 7}}), ("users", "7", "k")),
        ("field=user", ((), "k", '{"user": "{id}"}'), ("users", "{id}", "k")),
        ("namespace=memories/{id}", ("memories/ann/work", "k", 1), ("users", "ann", "work", "k")),
        ("namespace=*/u-{id}", ("acme/u-ann", "k", 1), ("users", "ann", "acme", "k")),
        ("key={id}", ((), "../ann", 1), ("users", "../ann", "../ann")),
        ("key=chat:{id}:*", ((), "chat:ann-marie:1", 1), ("users", "ann-marie", "chat:ann-marie:1")),
    ],
)
def test_an_id_becomes_the_subject_and_one_label(memory, id_from, line, place):
    memory.import_backend(Lines(line), namespace="users/{id}", id_from=id_from)
    assert places(memory) == {place: (place[1],)}


@pytest.mark.parametrize(
    ("id_from", "line", "reason"),
    [
        (None, ((), "k", 1), "no user's id"),
        ("field=user", ((), "k", {"user": ""}), "no user's id"),
        ("field=user", ((), "k", {"user": ["ann", "bob"]}), "several"),
        ("field=user", ((), "k", {"user": True}), "must be text"),
        ("namespace=memories/{id}", ("memories", "k", 1), "no user's id"),
        ("namespace=memories/{id}", ("settings/ann", "k", 1), "no user's id"),
        ("key={id}-*", ((), "ann-marie-1", 1), "more than one way"),
    ],
)
def test_a_record_without_one_id_lands_in_nobodys_namespace(memory, id_from, line, reason):
    [why] = memory.import_backend(Lines(line), namespace="users/{id}", id_from=id_from).unfit
    assert (reason in why, places(memory)) == (True, {})


def test_without_a_namespace_for_each_user_it_moves_in_as_unattributed(memory):
    memory.forget_subject("bob")
    lines = Lines(("users/ann", "k", 1), ("users/bob", "k", 1), ("settings", "k", 1), ((), "k", 1))
    result = memory.import_backend(lines, id_from="namespace=users/{id}")
    assert (result.imported, result.skipped, result.unattributed) == (3, 1, 2)
    receipt = memory.forget_subject("ann")
    assert (receipt.count, [each.code for each in receipt.cautions]) == (1, ["unattributed"])


@pytest.mark.parametrize(
    "id_from", ["user_id", "field=", "label=2", "key=id", "key={id}*", "key={id}{id}", "namespace=/{id}", 7]
)
def test_a_malformed_id_from_is_refused(memory, id_from):
    with pytest.raises(unghost.InvalidInput, match=r"\{id\}"):
        memory.import_backend(Lines(), id_from=id_from)


def test_purge_source_finds_the_copies_and_keeps_what_had_no_id(cli, tmp_path):
    with langgraph_sqlite.application(path := tmp_path / "store.db", journal="DELETE") as store:
        store.put(("memories", "alice"), "home", {"text": "12 Alder Lane, Denver"})
        store.put(("settings",), "tone", {"text": "Brief and polite"})
        given = ["--backend", f"langgraph+sqlite://{path}", "--ns", "users/{id}"]
        given += ["--id-from", "namespace=memories/{id}"]
        ran = cli("import", *given)
        assert (ran.code, ran.out, "Left out 1 record" in ran.err) == (1, "Imported 1 record.\n", True)
        purged = cli("purge-source", *given, "--no-backups", "--yes", "--json")
        assert (purged.code, purged.json["status"]) == (1, "erased")
        assert store.list_namespaces() == [("settings",)]
    assert "Alder Lane" in cli("read", "home", "--ns", "users/alice").out
