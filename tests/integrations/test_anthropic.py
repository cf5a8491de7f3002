import asyncio
import json
import logging
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import unghost

from support import DAY, all_bytes, contents, copy_of, everything_in, exit_code, posix_only, put_back, start_child
from support.faults import failing
from support.reader import recoverable

anthropic = pytest.importorskip("anthropic")
httpx2 = pytest.importorskip("httpx2")

from anthropic.lib.tools import ToolError  # noqa: E402
from anthropic.tools.memory import BetaLocalFilesystemMemoryTool  # noqa: E402

from unghost.integrations.anthropic import AsyncUnghostMemoryTool, UnghostMemoryTool  # noqa: E402

NOTE = "/memories/people/alice.md"
BOB = {"users/bob/anthropic-memory/people/alice.md": {"v": 1, "text": "bystander"}}


def create(path, text="text"):
    return {"command": "create", "path": path, "file_text": text}


def view(path, **more):
    return {"command": "view", "path": path, **more}


def edit(path, old, new):
    return {"command": "str_replace", "path": path, "old_str": old, "new_str": new}


def insert(path, line, text):
    return {"command": "insert", "path": path, "insert_line": line, "insert_text": text}


def delete(path):
    return {"command": "delete", "path": path}


def rename(old, new):
    return {"command": "rename", "old_path": old, "new_path": new}


def tool_of(memory, person="alice"):
    return UnghostMemoryTool(memory, namespace=("users", person), subjects=[person])


def yielded(data, home):
    return str(recoverable(data, home / "keys", try_every_key=False))


@pytest.fixture
def tool(memory):
    tool_of(memory, "bob").call(create(NOTE, "bystander"))
    return tool_of(memory)


# Against the SDK's own tool


def random_command(rng, known):
    def path():
        if known and rng.random() < 0.6:
            return rng.choice(known)
        names = rng.choices(["a", "a-b", "a.md", "B", ".h", "é"], k=rng.choice([0, 1, 1, 2, 2, 3, 4]))
        return "/".join(["/memories", *names]) + rng.choice(["", "", "", "/", "/."])

    def text(most):
        return "".join(rng.choices(["x", "y", "tea", "\n", "\n", "\r\n", "ü"], k=rng.randint(0, most)))

    return rng.choice(
        [
            lambda: create(path(), text(9) * rng.choice([1, 1, 1, 256])),
            lambda: create(path(), text(9)),
            lambda: view(path()),
            lambda: view(path(), view_range=[rng.randint(-1, 4), rng.randint(-2, 6)]),
            lambda: edit(path(), text(2), text(3)),
            lambda: edit(path(), text(1), text(3)),
            lambda: insert(path(), rng.randint(-1, 3), text(3)),
            lambda: rename(rng.choice([path(), path().rpartition("/")[0]]), path() + rng.choice(["", "/n"])),
            lambda: delete(path()),
        ]
    )()


def comparable(tool, command):
    """Without the documented differences: the words of errors, the sizes of folders, and a delete's receipt."""
    try:
        answer = tool.call(command)
    except ToolError:
        return None
    if "directories up to" in answer:
        header, _, *rows = answer.split("\n")
        return [header, *(re.sub(r"^\S+(?=\t.*/$)", "", row) for row in rows)]
    return answer.partition(". The data is erased")[0]


@pytest.mark.parametrize("seed", range(2))
def test_it_agrees_with_the_sdks_tool(memory, tmp_path, seed):
    rng, theirs, ours = random.Random(seed), BetaLocalFilesystemMemoryTool(str(tmp_path / "sdk")), tool_of(memory)
    files, worked = {}, set()
    for _ in range(300):
        command = random_command(rng, sorted(files))
        expected = comparable(theirs, command)
        assert comparable(ours, command) == expected, command
        worked.add((command["command"], expected is not None))
        files = {}
        for path in sorted(theirs.memory_root.rglob("*"), reverse=True):
            if path.is_file():
                files[f"/{path.relative_to(theirs.base_path).as_posix()}"] = path.read_bytes().decode()
            elif not any(path.iterdir()):
                path.rmdir()
        stored = {"/".join(("/memories", *r.namespace[3:], r.key)): r.value["text"] for r in memory.records()}
        assert stored == files
    assert len(worked) == 12  # Each command both worked and failed.


def test_a_folders_size_is_that_of_its_files(tool):
    assert tool.call(view("/memories")).endswith("\n0B\t/memories")
    tool.call(create("/memories/a/b/c/d", "x" * 1024))
    tool.call(create("/memories/a/e", "ü" * 256))
    rows = tool.call(view("/memories")).split("\n")[1:]
    assert rows == ["1.5K\t/memories", "1.5K\t/memories/a/", "1K\t/memories/a/b/", "512B\t/memories/a/e"]


# Forgetting

REMOVALS = {
    "file": lambda tool, memory: tool.call(delete(NOTE)),
    "folder": lambda tool, memory: tool.call(delete("/memories/people/")),
    "edit": lambda tool, memory: tool.call(edit(NOTE, "Denver", "Oslo")),
    "rename": lambda tool, memory: [tool.call(rename(NOTE, "/memories/b")), tool.call(delete("/memories/b"))],
    "rename folder": lambda tool, memory: [
        tool.call(rename("/memories/people", "/memories/b")),
        tool.call(edit("/memories/b/alice.md", "Denver", "")),
    ],
    "clear": lambda tool, memory: tool.clear_all_memory(),
    "subject": lambda tool, memory: memory.forget_subject("alice"),
    "namespace": lambda tool, memory: memory.forget_namespace("users/alice"),
}


@pytest.mark.parametrize("removal", REMOVALS)
def test_what_is_removed_is_in_no_copy(tool, memory, home, removal):
    copies = []
    for command in create(NOTE, "Lives in Denver"), insert(NOTE, 1, "Likes tea"), edit(NOTE, "tea", "green tea"):
        tool.call(command)
        copies.append(copy_of(home / "data"))
    assert [found.key for found in memory.search("Denver", namespace="users/alice")] == ["alice.md"]
    assert all("Denver" in yielded(copy, home) for copy in copies)
    assert memory.receipts() == []

    REMOVALS[removal](tool, memory)
    assert {receipt.status for receipt in memory.receipts()} == {"erased"}
    assert memory.search("Denver") == []
    assert contents(memory, "users/bob") == BOB
    assert b"Denver" not in all_bytes(home)
    for copy in *copies, home / "data":
        assert "Denver" not in yielded(copy, home)
        assert "bystander" in yielded(copy, home)


def test_a_delete_takes_whole_names_and_only_the_tools_records(tool, memory):
    memory.write("own", "kept", namespace="users/alice/memories")
    for name in "a/x", "a/b/y", "a-b/x", "ab", "a.md":
        tool.call(create(f"/memories/{name}"))
    answer = tool.call(delete("/memories/a"))
    [receipt] = memory.receipts()
    assert (receipt.count, receipt.summary in answer, receipt.id in answer) == (2, True, True)
    assert len(contents(memory, "users/alice/anthropic-memory")) == 3
    assert "erased" in tool.clear_all_memory()
    assert contents(memory) == BOB | {"users/alice/memories/own": "kept"}
    assert "erased" not in tool.clear_all_memory()


@pytest.mark.parametrize("path", [NOTE, "/memories/people"])
def test_a_delete_reaches_an_expired_file(tool, memory, home, clock, path):
    tool.call(create(NOTE, "Denver"))
    memory.renew("alice.md", "1d", namespace="users/alice/anthropic-memory/people")
    clock.advance(2 * DAY)
    assert "The data is erased" in tool.call(delete(path))
    assert "Denver" not in yielded(home / "data", home)
    with pytest.raises(ToolError, match="nothing was deleted"):
        tool.call(delete(path))


def test_an_incomplete_forget_is_not_called_erasure(home, caplog):
    with unghost.open(home) as memory:
        tool_of(memory).call(create(NOTE, "Denver"))
        backup = copy_of(home / "data")
        memory.forget("other")
    put_back(backup, home / "data")
    with unghost.open(home) as memory:
        tool, moved = tool_of(memory), "/memories/moved"
        commands = edit(NOTE, "Denver", "Oslo"), rename(NOTE, moved), delete(moved), delete(moved)
        for answer in map(tool.call, commands):
            assert "NOT erased (status: unverified)" in answer
            assert "Successfully deleted" not in answer
    assert [record.levelname for record in caplog.records] == ["WARNING"] * 4
    assert not re.search("Denver|alice|moved", caplog.text)


def test_edits_keep_subjects_and_expiry(tool, memory):
    tool.call(create(NOTE, "Denver"))
    memory.renew("alice.md", "1d", namespace="users/alice/anthropic-memory/people")
    [before] = memory.records("users/alice")
    nameless = UnghostMemoryTool(memory, namespace="users/alice")
    for command in edit(NOTE, "Denver", "Oslo"), insert(NOTE, 0, "x"), rename(NOTE, "/memories/b"):
        nameless.call(command)
    [after] = memory.records("users/alice")
    assert (after.subjects, after.expires_at) == (("alice",), before.expires_at)


def test_a_block_stops_a_conversation_that_is_under_way(tool, memory):
    memory.forget_subject("alice", block=True)
    with pytest.raises(ToolError, match="blocked"):
        tool.call(create(NOTE))


def test_a_rename_that_fails_moves_nothing(tool, memory):
    tool.call(create("/memories/a/x"))
    tool.call(create("/memories/a" + "/d" * 31))
    before = contents(memory)
    with pytest.raises(ToolError, match="at most 32"):
        tool.call(rename("/memories/a", "/memories/b/c"))
    with failing("commit"), pytest.raises(unghost.StorageError):
        tool.call(rename("/memories/a", "/memories/b"))
    assert contents(memory) == before


# Bad input

OUTSIDE = ["", "/", "memories/people", "/memoriesX", "/memories/people/..", "/memories/../bob", "/memories\\people"]
ODD = ["a\\..\\b", "a\0", "a\nb", "\ud800", "x" * 256, "a/" * 33, "/" * 20_000]


@pytest.mark.parametrize("path", OUTSIDE + [f"/memories/{name}" for name in ODD], ids=lambda path: ascii(path[:24]))
def test_a_bad_path_is_refused_by_every_command(tool, memory, path):
    tool.call(create(NOTE))
    before = contents(memory)
    for command in view(path), create(path), edit(path, "t", ""), insert(path, 0, ""), delete(path), rename(NOTE, path):
        with pytest.raises(ToolError, match=r"path (must|has at most)"):
            tool.call(command)
    assert contents(memory) == before


@pytest.mark.parametrize("root", ["/memories", "/memories/", "/memories//", "/memories/./."])
def test_the_root_stays(tool, memory, root):
    tool.call(create(NOTE))
    for command in delete(root), rename(root, "/memories/x"), rename(NOTE, root), create(root):
        with pytest.raises(ToolError):
            tool.call(command)
    assert (len(memory.records()), memory.receipts()) == (2, [])


def test_both_spellings_of_a_name_are_one_path(tool):
    tool.call(create("/memories/e\u0301/x"))
    with pytest.raises(ToolError, match="into itself"):
        tool.call(rename("/memories/\xe9", "/memories/e\u0301/y"))


FAULTY = [
    "secret",
    None,
    {},
    {"command": "secret"},
    {"command": "clear_all_memory"},
    {"command": ["secret"]},
    {"command": "delete"},
    {"command": "str_replace", "path": "/memories/secret", "old_str": "secret"},
    create("/memories/secret"),
    create("/memories/secret/x"),
    create("/memories/new", "secret\ud800"),
    create("/memories/new", {"secret": 1}),
    view("/secret"),
    view("/memories/secret2"),
    view("/memories/secret", view_range="secret"),
    view("/memories/secret", view_range=[1]),
    edit("/memories/secret", "secret", "x"),
    edit("/memories/secret", "no secret", "x"),
    edit("/memories/secret", "secret secret", "\ud800"),
    insert("/memories/secret", "secret", "x"),
    insert("/memories/secret", 5, "secret"),
    rename("/memories/secret2", "/memories/x"),
    delete(["/memories/secret"]),
]


def test_an_error_repeats_nothing_and_changes_nothing(tool, memory):
    tool.call(create("/memories/secret", "secret secret"))
    before, twin = contents(memory), AsyncUnghostMemoryTool(memory, namespace="users/alice")
    for command in [*FAULTY, create("/memories/new", "secret" * 3_000_000)]:
        for call in tool.call, lambda command: asyncio.run(twin.call(command)):
            with pytest.raises(ToolError) as raised:
                call(command)
            assert "secret" not in everything_in(raised.value) + raised.value.content
    assert contents(memory) == before


def test_a_view_of_too_many_lines_needs_a_range(tool):
    tool.call(create(NOTE, "\n" * 1_000_000))
    with pytest.raises(ToolError, match="view_range"):
        tool.call(view(NOTE))
    assert tool.call(view(NOTE, view_range=[2, 2])).endswith("     2\t")


@pytest.mark.parametrize(("value", "error"), [({"v": 2, "text": "x"}, "newer"), ("x", "not one")])
def test_another_layout_is_refused_but_can_be_deleted(tool, memory, value, error):
    memory.write("x", value, namespace="users/alice/anthropic-memory")
    for command in view("/memories"), insert("/memories/x", 0, "y"):
        with pytest.raises(unghost.StorageError, match=error):
            tool.call(command)
    assert "erased" in tool.call(delete("/memories/x"))


@pytest.mark.parametrize("arguments", [{"namespace": ""}, {"subjects": [""]}, {"memory": "./memory"}])
def test_bad_arguments(memory, arguments):
    with pytest.raises(unghost.InvalidInput):
        UnghostMemoryTool(**{"memory": memory} | arguments)


# Concurrency


def add_and_edit(tool, writer):
    for number in range(8):
        tool.call(insert(NOTE, 0, f"<{writer} {number} draft>"))
        tool.call(edit(NOTE, f"<{writer} {number} draft>", f"<{writer} {number}>"))


@posix_only
def test_concurrent_edits_lose_nothing(tool, memory):
    tool.call(create(NOTE, ""))
    children = [start_child(lambda writer=writer: add_and_edit(tool, writer)) for writer in "ab"]
    with ThreadPoolExecutor() as pool:
        list(pool.map(add_and_edit, [tool, tool], "cd"))
    assert [exit_code(child) for child in children] == [0, 0]
    [record] = memory.records("users/alice")
    assert sorted(record.value["text"].splitlines()) == [f"<{w} {number}>" for w in "abcd" for number in range(8)]


# The SDK's runners


class Script:
    """A model that sends these commands one by one, and keeps the results that it is sent."""

    def __init__(self, *commands):
        self.commands, self.results = list(commands), []
        self.transport = httpx2.MockTransport(self.answer)

    def answer(self, request):
        body = json.loads(request.content)
        self.tools = body.get("tools") or self.tools
        if not isinstance(last := body["messages"][-1]["content"], str):
            self.results += last
        block, stop = {"type": "text", "text": "Done."}, "end_turn"
        if self.commands:
            call = {"id": f"toolu_{len(self.results)}", "name": "memory", "input": self.commands.pop(0)}
            block, stop = {"type": "tool_use", **call}, "tool_use"
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "scripted", "content": [block]}
        usage = {"input_tokens": 0, "output_tokens": 0}
        return httpx2.Response(200, json=message | {"stop_reason": stop, "usage": usage})

    def runner(self, client, http, tool):
        return client(api_key="unused", http_client=http(transport=self.transport)).beta.messages.tool_runner(
            model="scripted", max_tokens=9, messages=[{"role": "user", "content": "Go."}], tools=[tool]
        )


def run_blocking(script, home, **options):
    with unghost.open(home) as memory:
        script.runner(anthropic.Anthropic, httpx2.Client, UnghostMemoryTool(memory, **options)).until_done()


def run_async(script, home, **options):
    async def main():
        async with unghost.aopen(home) as memory:
            tool = AsyncUnghostMemoryTool(memory, **options)
            await script.runner(anthropic.AsyncAnthropic, httpx2.AsyncClient, tool).until_done()

    asyncio.run(main())


@pytest.mark.parametrize("run", [run_blocking, run_async])
def test_the_sdks_runner_drives_every_command(tool, memory, home, run, caplog):
    options = {"namespace": "users/alice", "subjects": ["alice"], "cache_control": {"type": "ephemeral"}}
    first = Script(create(NOTE, "Lives in Denver"), insert(NOTE, 1, "Likes tea"), edit(NOTE, "tea", "jam"), view(NOTE))
    run(first, home, **options)
    assert first.tools == [{"type": "memory_20250818", "name": "memory", "cache_control": {"type": "ephemeral"}}]
    assert first.results[-1]["content"].endswith("1\tLives in Denver\n     2\tLikes jam\n     3\t")
    backup = copy_of(home / "data")
    assert memory.search("Denver", subject="alice")

    second = Script(rename(NOTE, "/memories/b"), delete("/memories/"), delete("/memories/b"), view("/memories/b"))
    run(second, home, **options)
    assert [bool(result.get("is_error")) for result in second.results] == [False, True, False, True]
    assert memory.receipts()[-1].summary in second.results[2]["content"]
    assert (memory.search("Denver"), contents(memory)) == ([], BOB)
    assert "Denver" not in yielded(backup, home)
    assert caplog.text == ""


def test_what_the_runner_logs_has_no_text_or_path(tool, caplog):
    caplog.set_level(logging.INFO)
    script = Script(create("/memories/secret", "secret"), {"command": "secret"})
    with failing("commit"):
        script.runner(anthropic.Anthropic, httpx2.Client, tool).until_done()
    assert [result["is_error"] for result in script.results] == [True, True]
    assert "The disk is full" in caplog.text
    assert not re.search("secret|alice", caplog.text)


def test_the_async_tool_clears(tool, memory):
    tool.call(create(NOTE))
    assert "erased" in asyncio.run(AsyncUnghostMemoryTool(memory, namespace="users/alice").clear_all_memory())
    assert contents(memory) == BOB


@pytest.mark.parametrize("nothing", [{}, {"new_str": None}])
def test_a_replacement_without_new_str_erases_the_text(tool, home, nothing):
    tool.call(create(NOTE, "Likes tea. Is diabetic."))
    before = copy_of(home / "data")
    tool.call({"command": "str_replace", "path": NOTE, "old_str": " Is diabetic."} | nothing)
    assert tool.call(view(NOTE)).endswith("\tLikes tea.")
    assert "diabetic" not in yielded(before, home)


def test_a_replacement_under_another_name_is_no_deletion(tool):
    tool.call(create(NOTE, "Likes tea."))
    with pytest.raises(ToolError, match="new_str must be given"):
        tool.call({"command": "str_replace", "path": NOTE, "old_str": "tea", "new_string": "coffee"})
    assert tool.call(view(NOTE)).endswith("\tLikes tea.")
