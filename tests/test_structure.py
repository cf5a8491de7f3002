"""The shape of the code: one owner for a forget, doors that are enforced, and a public surface that is closed."""

import ast
import inspect
import os
import re
import shutil
import subprocess
import sys
import tomllib
import typing
from importlib import import_module
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import unghost

from support import ROOT

SOURCE = ROOT / "src/unghost"
PUBLIC = ["unghost", *(f"unghost.{name}" for name in ("admin", "extension", "metrics", "report", "testing"))]


def test_a_plain_forget_runs_in_few_files(memory):
    memory.write("tz", "UTC", namespace="users/alice", subjects=["alice"])
    ran = set()
    sys.setprofile(lambda frame, event, _: ran.add(Path(frame.f_code.co_filename)))
    try:
        receipt = memory.forget("tz", namespace="users/alice")
    finally:
        sys.setprofile(None)
    ours = {path for path in ran if path.is_relative_to(Path(unghost.__file__).parent)}
    assert receipt.status == "erased"
    assert 5 <= len(ours) <= 24


def files_with(pattern):
    return {
        path.relative_to(SOURCE).as_posix() for path in SOURCE.rglob("*.py") if re.search(pattern, path.read_text())
    }


def test_one_module_signs_and_one_logs_an_intent():
    assert files_with(r"receipts\.issue\b|import .*\bissue\b|append\(\s*Event\.OUTCOME") == {"store/erasure/cases.py"}
    assert files_with(r"\btransaction=os\.urandom|append\(\s*Event\.(INTENT|GUARDED)") == {"store/erasure/forget.py"}


def defines(file, name):
    body = ast.parse((ROOT if file.startswith("tests/") else SOURCE).joinpath(file).read_bytes()).body
    for part in name.split("."):
        if (body := next((node.body for node in body if getattr(node, "name", None) == part), None)) is None:
            return False
    return True


def test_the_audit_page_leads_to_functions_and_tests_that_exist():
    named = re.findall(r"`([\w/]+\.py)::([\w.]+)`", (ROOT / "docs/design/audit.md").read_text(encoding="utf-8"))
    assert len(named) > 40
    assert [each for each in named if not defines(*each)] == []
    assert not defines("store/memory.py", "Memory.shred")


def test_mutation_finds_the_forget_path():
    plugin = (ROOT / "tests/mutation/plugin.py").read_text()  # Importing it would need `coverage`.
    patterns = ast.literal_eval(re.search(r"FILES = (\[[^]]*\])", plugin)[1])
    assert [pattern for pattern in patterns if not list(SOURCE.glob(pattern))] == []
    covered = {path.relative_to(SOURCE).as_posix() for pattern in patterns for path in SOURCE.glob(pattern)}
    assert files_with(r"destroy_and_read_back|def judge\(|def conclude\(") <= covered


def types_in(hint):
    if inspect.isclass(hint) and hint.__module__.startswith("unghost"):
        yield hint
    for part in typing.get_args(hint):
        for each in part if isinstance(part, list) else [part]:
            yield from types_in(each)


def types_given_by(thing, known):
    """What a function returns, or what a class has in its public fields, properties and methods."""
    if not inspect.isclass(thing):
        return set(types_in(typing.get_type_hints(inspect.unwrap(thing), localns=known).get("return")))
    fields = [hint for name, hint in typing.get_type_hints(thing, localns=known).items() if not name.startswith("_")]
    members = [getattr(each, "fget", each) for name, each in vars(thing).items() if not name.startswith("_")]
    calls = [types_given_by(each, known) for each in members if inspect.isfunction(each)]
    return {each for hint in fields for each in types_in(hint)}.union(*calls)


def test_every_type_that_a_public_call_returns_is_exported():
    exported = [getattr(module, name) for module in map(import_module, PUBLIC) for name in module.__all__]
    known = {"ArrayLike": object, "MeterProvider": object, "Guard": unghost.Guard}
    ours = [each for each in exported if inspect.isclass(each) or inspect.isfunction(each)]
    given = set().union(*(types_given_by(each, known) for each in ours))
    assert unghost.Step in given
    # `aopen` returns a coroutine, whose class nobody names.
    assert {each.__name__ for each in given if each not in exported} == {"_Opening"}


INTRUSIONS = {
    "integrations/openai.py": ("unghost.store.storage", "Integrations use the public names"),
    "guard/workflow.py": ("unghost.store.erasure.forget", "The guard and the back ends"),
    "cli/keys.py": ("unghost.store.key_admin.mirrors", "Commands and readers"),
    "store/erasure/select.py": ("unghost.store.retention.sweep", "Inside the store"),
    "rules/verdict.py": ("unghost.keyring.slots", "A folder imports only"),
}


@pytest.fixture
def lint(tmp_path):
    """Runs a linter on a copy of the source, in which each of those files reaches past a door."""
    shutil.copytree(SOURCE, tmp_path / "src/unghost", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for file, (module, _) in INTRUSIONS.items():
        with open(tmp_path / "src/unghost" / file, "a") as source:
            source.write(f"\nimport {module}\n\nunghost.open('.')._home\n")

    def run(tool, *arguments):
        command, env = [Path(sys.executable).parent / tool, *arguments], {"PYTHONPATH": "src", "COLUMNS": "200"}
        return subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True).stdout

    return run


def test_an_import_past_a_door_fails_the_lint(lint):
    found = lint("lint-imports", "--no-cache", "--no-logo")
    assert [name for _, name in INTRUSIONS.values() if not re.search(rf"^{name}.* BROKEN", found, re.M)] == []


def test_a_private_attribute_fails_the_lint(lint):
    found = lint("ruff", "check", "--no-cache", "--output-format", "concise", "src").replace("\\", "/")
    assert set(re.findall(r"src/unghost/(\S+?):.* SLF001", found)) == set(INTRUSIONS)


def test_no_typer_is_allowed_with_which_a_command_crashes():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    [typer] = [each for each in map(Requirement, listed) if each.name == "typer"]
    assert list(typer.specifier.filter(["0.16.0", "0.18.0", "0.19.0"])) == []
