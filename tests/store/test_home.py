import ast
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import unghost

from support import ROOT, Clock, contents, exists, problems, set_policy
from support.sides import needs_folder


@needs_folder("keys", "where a key folder may be")
def test_a_new_home_keeps_its_keys_out_of_git_and_backups(home):
    unghost.open(home).close()
    assert (home / "keys/.gitignore").read_text() == "*\n"
    assert (home / "keys/CACHEDIR.TAG").read_text().startswith("Signature: 8a477f597d28d172789f06886806bc55")
    if sys.platform != "win32":
        assert (home / "keys").stat().st_mode & 0o777 == 0o700


def test_create_false_makes_nothing(home):
    with pytest.raises(unghost.StorageError, match="no unghost home"):
        unghost.open(home, create=False)
    assert not exists(home)


def test_keys_in_another_folder(tmp_path):
    home, keys = tmp_path / "a b?c#%20é", tmp_path / "elsewhere"
    with unghost.open(home, keys=keys) as memory:
        memory.write("k", 1)
    with pytest.raises(unghost.KeyringError, match="missing"):
        unghost.open(home)
    with pytest.raises(unghost.StorageError, match="holds a home's keys"):
        unghost.open(tmp_path / "second", keys=keys)
    with unghost.open(home, keys=keys) as memory:
        assert memory.read("k") == 1
    assert [path.name for path in home.iterdir()] == ["data"]


@pytest.mark.parametrize("keys", ["data", "data/keys", "."])
@needs_folder("keys", "where a key folder may be")
@needs_folder("data", "where a home folder may be")
def test_keys_must_lie_apart_from_the_data(home, keys):
    with pytest.raises(unghost.InvalidInput, match="apart"):
        unghost.open(home, keys=home / keys)


@needs_folder("keys", "where a key folder may be")
@needs_folder("data", "where a home folder may be")
def test_the_keys_do_not_move_in_with_other_files(home, tmp_path):
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers/thesis.txt").write_text("would be skipped by backups")
    with pytest.raises(unghost.StorageError, match="folder of their own"):
        unghost.open(home, keys=tmp_path / "papers")


@pytest.mark.parametrize("place", ["", None, 7, "a\0", "\ud800", "postgresql://user:hunter2@localhost/db"])
def test_a_home_is_a_folder(place):
    with pytest.raises(unghost.InvalidInput) as caught:
        unghost.open(place)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("moment", [1.8e12, float("nan"), -1, "now"])
def test_a_clock_that_goes_wrong_cannot_reach_the_ledger(memory, clock, moment):
    memory.write("k", 1)
    right, clock.now = clock.now, moment
    with pytest.raises(unghost.InvalidInput, match="clock"):
        memory.forget("k")
    clock.now = right
    assert (memory.read("k"), problems(memory)) == (1, [])


@needs_folder("data", "where a home folder may be")
def test_a_file_in_place_of_the_home(home):
    home.write_text("")
    with pytest.raises(unghost.StorageError):
        unghost.open(home)


@pytest.mark.parametrize("text", ["scope = ", 'scop = "visibility"'])
def test_a_bad_policy_names_its_place(home, text):
    unghost.open(home).close()
    set_policy(home, text)
    with pytest.raises(unghost.InvalidInput, match=r"unghost\.toml|policy in the database"):
        unghost.open(home)


def test_a_home_in_format_1_opens_whole(tmp_path):
    """The archive is never made again: it stands for what users have stored."""
    zipfile.ZipFile(ROOT / "tests/fixtures/format-1.zip").extractall(tmp_path)
    (tmp_path / "home/keys").chmod(0o700)
    with unghost.open(tmp_path / "home", clock=Clock()) as memory:
        assert contents(memory) == {"note": {"text": "Grüße", "n": [1, 2.5, None]}, "users/bob/tz": "Europe/Oslo"}
        record = memory.get("tz", namespace="users/bob")
        assert (record.subjects, record.ref.version, record.expires_at) == (("bob",), 2, Clock()() + 3600)
        receipt = unghost.verify_receipt((tmp_path / "receipt.json").read_bytes(), memory.public_key())
        assert receipt == memory.forget_subject("alice", block=True, idempotency_token="token-1")
        with pytest.raises(unghost.WriteRefused):
            memory.write("k", 1, subjects=["alice"])
        assert problems(memory) == []
        assert memory.forget_namespace("users").count == 1


@pytest.mark.parametrize("restored", [False, True])
def test_a_home_and_a_backup_in_format_2_open_whole(tmp_path, restored):
    """Like the first, this archive is never made again."""
    zipfile.ZipFile(ROOT / "tests/fixtures/format-2.zip").extractall(tmp_path)
    (tmp_path / "home/keys").chmod(0o700)
    if restored:
        (tmp_path / "home/data/memory.db").unlink()
        restore = ["restore", tmp_path / "backup.db", "--home", tmp_path / "home", "--yes", "--finish"]
        subprocess.run([sys.executable, "-m", "unghost", *restore], check=True)
    with unghost.open(tmp_path / "home", clock=Clock()) as memory:
        assert contents(memory) == {
            "notes/summary": "lives in Norway",
            "users/bob/tz": "Europe/Oslo",
            "users/dee/card": {"name": "Dee"},
        }
        assert [record.key for record in memory.search(vector=[1, 0, 0])] == ["tz"]
        assert unghost.verify_receipt((tmp_path / "receipt.json").read_bytes(), memory.public_key()).status == "erased"
        assert [line["value"] for line in memory.export(subject="carol")] == ["under dispute"]
        (hold,) = memory.holds()
        assert [receipt.status for receipt in memory.release(hold.id)] == ["erased"]
        assert problems(memory) == []
        assert memory.forget_subject("bob").count == 2  # The summary goes with its source.


def test_an_upgraded_home_is_searched_and_followed(tmp_path):
    zipfile.ZipFile(ROOT / "tests/fixtures/format-1.zip").extractall(tmp_path)
    with ThreadPoolExecutor(4) as pool:  # All of them find format 1, and one upgrades it.
        memory, other, *rest = pool.map(lambda _: unghost.open(tmp_path / "home", clock=Clock()), range(4))
    assert [record.key for record in memory.search("oslo")] == ["tz"]
    other.write("trip", "Oslo")
    assert len(memory.search("oslo")) == 2
    for each in (memory, other, *rest):
        each.close()


FRAMEWORKS = {"agents", "anthropic", "asyncio", "langchain_core", "langgraph", "mcp", "numpy", "onnxruntime", "openai"}


@pytest.mark.parametrize(
    ("module", "more"), [("unghost.guard.guard", {"typer", "rich"}), ("unghost.cli.records", set())]
)
def test_importing_loads_no_framework(module, more):
    loaded = subprocess.check_output([sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"], text=True)
    assert "unghost.store" in loaded.split()
    assert not (FRAMEWORKS | more) & set(loaded.split())


def test_the_rules_import_nothing_that_touches_the_world():
    nodes = [
        node for path in (ROOT / "src/unghost/rules").glob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))
    ]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    pure = {"collections.abc", "dataclasses", "datetime", "difflib", "enum", "msgspec", "re", "typing", "unicodedata"}
    pure |= {"decimal", "html", "ipaddress", "json", "urllib.parse", "struct", "zlib", "dateutil", "phonenumbers"}
    plumbing = {"unghost.errors", "unghost.times", "unghost.wording"}
    pure |= {
        "ahocorasick_rs",
        "base64",
        "binascii",
        "bisect",
        "collections",
        "contextlib",
        "functools",
        "itertools",
        "math",
        "msgspec.structs",
        "operator",
        "uuid",
    }
    assert {module for module in modules if not module.startswith("unghost.rules")} <= pure | plumbing
