"""The memory file of MCP's reference server, and importing under a namespace."""

import gzip
import io
import json

import pytest

import unghost

from support import contents, copy_of, everything_in
from support.reader import recoverable


def entity(name, *observations, **more):
    return {"type": "entity", "name": name, "entityType": "person", "observations": list(observations), **more}


def relation(start, kind, end):
    return {"type": "relation", "from": start, "to": end, "relationType": kind}


GRAPH = [
    entity("Alice", "Lives in Denver", "Drinks oolong"),
    entity("Bob", "Lives in Oslo"),
    entity("Acme"),
    relation("Alice", "knows", "Bob"),
    relation("Bob", "mentors", "Alice"),
    relation("Alice", "talks to", "Alice"),
    relation("Bob", "works at", "Acme"),
]


def saved(*lines):
    return "\n".join(map(json.dumps, lines)).encode()


def run(memory, *lines, **options):
    return memory.import_file(io.BytesIO(saved(*lines)), **options)


def test_forgetting_an_entity_takes_its_observations_and_relations_and_no_more(memory, home):
    assert run(memory, *GRAPH, namespace="team/notes").imported == 7
    assert {record.namespace for record in memory.records()} == {("team", "notes")}
    assert [record.key for record in memory.search("oolong", namespace="team/notes")] == ["entity:Alice"]
    before = copy_of(home / "data")

    receipt = memory.forget_subject("Alice")
    assert (receipt.status, receipt.count) == ("erased", 4)
    kept = {
        "team/notes/entity:Acme": {"name": "Acme", "entityType": "person", "observations": []},
        "team/notes/entity:Bob": {"name": "Bob", "entityType": "person", "observations": ["Lives in Oslo"]},
        "team/notes/relation:Bob|works at|Acme": {"from": "Bob", "to": "Acme", "relationType": "works at"},
    }
    assert contents(memory) == kept
    assert memory.search("oolong Alice") == []
    assert recoverable(before, home / "keys", try_every_key=False) == sorted(kept.values(), key=str)

    again = run(memory, *GRAPH, namespace="team/notes")
    assert (again.imported, again.skipped, contents(memory)) == (3, 4, kept)


def test_no_two_lines_share_a_key(memory):
    lines = [
        relation("a|b", "c", "d"),
        relation("a", "b|c", "d"),
        relation("a\\", "b", "c|d"),
        entity("relation:a|b|c"),
    ]
    run(memory, *lines, relation("a", "b", "c"), relation("a|b", "c\\", "d"), relation("a|b", "c|", "d"))
    assert len(memory.records()) == 7


def test_an_entity_on_two_lines_keeps_the_observations_of_both(memory):
    twice = [relation("Zoë", "knows", "Bob")] * 2
    assert run(memory, entity("Zoë", "one"), *twice, entity("Zoe\u0308", "two")).imported == 2
    assert memory.read("entity:Zoë")["observations"] == ["one", "two"]


def test_a_forks_fields_stay_and_an_ordinary_line_may_come_between(memory):
    shouted = {"TYPE": "Entity", "Name": "Bob", "entitytype": "person", "Observations": []}
    run(memory, entity("Alice", createdAt="2025-01-01"), {"key": "k", "value": {"type": "entity"}}, shouted)
    assert memory.read("entity:Alice")["createdAt"] == "2025-01-01"
    assert memory.read("entity:Bob") == {"name": "Bob", "entityType": "person", "observations": []}
    assert memory.read("k") == {"type": "entity"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ({"type": "canary"}, "neither 'entity' nor 'relation'"),
        ({"type": "entity", "observations": ["canary"]}, "no 'name'"),
        (entity("", "canary"), "'name' must not be empty"),
        (entity(7, "canary"), "'name' must be text"),
        (entity("canary") | {"observations": "canary"}, "list of texts"),
        (entity("canary", "\ud83d"), "Unicode"),
        (entity("canary", Name="canary"), "twice"),
        ({"memories": ["canary"]}, "valid JSON, but not a record"),
        ({"entities": {"canary": {}}}, "'entities' must be a list"),
        ({"entities": [], "canary": ["canary"]}, "would be lost"),
        ({"type": "relation", "from": "canary", "relationType": "knows"}, "no 'to'"),
        (relation("canary" * 400, "knows", "canary" * 400), "longer than 4,096"),
    ],
)
def test_a_bad_line_is_named_but_not_quoted_and_nothing_is_imported(memory, line, cause):
    with pytest.raises(unghost.InvalidInput, match=f"^Line 8: .*{cause}.*Nothing was imported") as caught:
        run(memory, *GRAPH, line)
    assert "canary" not in everything_in(caught.value)
    assert contents(memory) == {}


def test_the_namespace_goes_in_front_of_a_lines_own(cli):
    lines = saved({"key": "a", "value": 1}, {"key": "b", "value": 2, "namespace": "notes"}, entity("Bob"))
    assert cli("import", "-", "--ns", "users/alice", stdin=lines).code == 0
    listed = [("/".join(record["namespace"]), record["key"]) for record in cli("list", "--json").json]
    assert listed == [("users/alice", "a"), ("users/alice", "entity:Bob"), ("users/alice/notes", "b")]


def test_a_namespace_that_was_meant_as_a_filter_is_refused(memory):
    lines = [{"key": "tz", "value": 1, "namespace": f"users/{name}"} for name in ("bob", "alice")]
    with pytest.raises(unghost.InvalidInput, match=r"Line 2: .*selects nothing"):
        run(memory, *lines, namespace="users/alice")
    assert contents(memory) == {}


def untyped(item):
    return {field: part for field, part in item.items() if field != "type"}


WHOLE = {"entities": list(map(untyped, GRAPH[:3])), "relations": list(map(untyped, GRAPH[3:]))}
FORMS = {
    "lines with no type": saved(*map(untyped, GRAPH)),
    "every line twice": saved(*GRAPH, *GRAPH),
    "a graph on one line": saved(WHOLE),
    "an indented graph": json.dumps(WHOLE, indent=2).encode(),
    "an indented graph from Windows": ("\n" + json.dumps(WHOLE, indent=2)).replace("\n", "\r\n").encode("utf-16"),
    "a graph with types and a version": saved({"version": 1, "entities": GRAPH[:3], "relations": GRAPH[3:]}),
    "a fork's marker first": saved({"type": "_aim", "source": "mcp-knowledge-graph"}, *GRAPH),
    "relation_type": saved(*GRAPH).replace(b"relationType", b"relation_type"),
    "a graph with 'type' for both": saved(WHOLE).replace(b"relationType", b"type").replace(b"entityType", b"type"),
    "a list on one line": saved(GRAPH),
    "an indented list": json.dumps(GRAPH, indent=2).encode(),
    "a list with leading commas": b"[" + saved(*GRAPH).replace(b"\n", b"\n,") + b"]",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_file_gives_the_same_records(memory, form):
    assert memory.import_file(io.BytesIO(FORMS[form])).imported == 7
    assert sorted((record.value for record in memory.records()), key=str) == sorted(map(untyped, GRAPH), key=str)
    assert memory.forget_subject("Alice").count == 4


def test_an_entity_whose_lines_disagree_loses_nothing(memory):
    later = entity("Alice", "one", "two", entityType="author", born=1990)
    run(memory, entity("Alice", "one"), later, later)
    assert memory.read("entity:Alice") == untyped(entity("Alice", "one", "two", born=1990)) | {
        "also": [{"entityType": "author"}]
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{\n  "results": [{"memory": "canary"}]\n}', "^Line 1: It is valid JSON, but not a record"),
        ('[\n  {"key": "k", "value": 1},\n  "canary"\n]', "^Item 2: It is not a JSON object"),
        ('{\n"entities": [{"name": "Bob"}, {"observations": ["canary"]}]}', "^Entity 2: It has no 'name'"),
        ('{\n\n  "entities": [\n    canary\n  ]\n}', "^The file.* not valid JSON .*line 4, column 5"),
        ('{\n"canary": 1,\n"canary": 2}', "^The file.* the same field twice"),
        ('{"key": "canary", "value": 1\n{"key": "k", "value": 1}', "^Line 1: It is not valid JSON"),
        ('{"name": "canary", "entities": []}', "would be lost"),
        ('{"results": [{"id": "1", "memory": "canary"}], "relations": []}', "from mem0.*--backend"),
        ('[{"id": "1", "memory": "canary", "user_id": "canary"}]', "^Item 1: .*from mem0"),
        ("PK\x03\x04canary", "compressed"),
        ("SQLite format 3\0canary", "SQLite database.*--backend"),
    ],
)
def test_a_file_is_refused_for_the_true_reason(memory, content, cause):
    with pytest.raises(unghost.InvalidInput, match=cause) as caught:
        memory.import_file(io.BytesIO(content.encode()))
    assert "canary" not in everything_in(caught.value)
    assert contents(memory) == {}


def test_a_file_is_not_put_under_a_literal_id(cli):
    ran = cli("import", "-", "--ns", "users/{id}", stdin=saved(*GRAPH))
    assert ran.code != 0
    assert "goes with --backend" in ran.err


def test_a_gzipped_file_is_not_blamed_on_its_encoding(memory):
    with pytest.raises(unghost.InvalidInput, match="compressed"):
        memory.import_file(io.BytesIO(gzip.compress(saved(*GRAPH))))


def test_a_forks_field_may_be_named_value(memory):
    run(memory, relation("Alice", "knows", "Bob") | {"value": 3})
    assert memory.read("relation:Alice|knows|Bob")["value"] == 3


def test_an_import_says_that_the_files_owner_is_not_its_subject(memory, caplog):
    run(memory, {"key": "k", "value": 1})
    assert caplog.text == ""
    run(memory, *GRAPH, namespace="users/carol")
    assert "forget the namespace" in caplog.text


def test_an_empty_input_brings_no_advice_to_delete_the_source(cli):
    ran = cli("import", "-")
    assert (ran.code, "had no records" in ran.err, "Delete it" in ran.err) == (0, True, False)


def test_a_forget_of_the_files_owner_says_what_it_leaves_until_the_file_is_imported_as_theirs(cli, memory, tmp_path):
    run(memory, *GRAPH, namespace="users/carol")
    memory.write("tz", "UTC", namespace="users/carol", subjects=["carol"])
    assert [(each.code, each.count) for each in memory.forget_subject("carol", dry_run=True).cautions] == [
        ("unattributed", len(GRAPH))
    ]
    assert memory.forget_subject("dave", dry_run=True).cautions == ()

    (tmp_path / "memory.jsonl").write_bytes(saved(*GRAPH))
    assert cli("import", str(tmp_path / "memory.jsonl"), "--ns", "users/carol", "--subject", "carol").code == 0
    assert "unattributed" not in [each.code for each in memory.forget_subject("carol").cautions]
    assert memory.records() == []
