"""A program that was written against a release keeps working: nothing in `fixtures/surface-*.txt` is ever lost."""

import dataclasses
import enum
from collections import UserDict
from types import SimpleNamespace
from typing import Annotated, Required, TypedDict, Unpack

import pytest
import typer

import unghost

from . import describing, surface
from .describing import PARTS, Part
from .surface import breaks
from support import ROOT

RELEASES = {file.stem: surface.load(file) for file in sorted((ROOT / "tests/fixtures").glob("surface-*.txt"))}
FIRST = RELEASES["surface-557aa81"]


@pytest.mark.parametrize("part", dict.fromkeys(part for parts in RELEASES.values() for part in parts))
def test_every_release_s_surface_is_still_there(part):
    for package in PARTS[part].needs:
        pytest.importorskip(package)
    current = PARTS[part].describe(inherited=True)
    found = [f"{name}: {each}" for name, parts in RELEASES.items() for each in breaks(parts.get(part, {}), current)]
    assert not found, "\n".join(found)


# Names and classes


def exported(name, before, after):
    return breaks(describing.exported(name, before, inherited=False), describing.exported(name, after, inherited=True))


def test_a_lost_name_is_a_break(monkeypatch):
    monkeypatch.setattr(unghost, "__all__", [name for name in unghost.__all__ if name != "connect"])
    assert "connect() is gone" in breaks(FIRST["unghost"], PARTS["unghost"].describe(inherited=True))


def test_a_lost_method_is_a_break(monkeypatch):
    monkeypatch.delattr(next(cls for cls in unghost.Memory.__mro__ if "renew" in vars(cls)), "renew")
    assert "Memory.renew() is gone" in breaks(FIRST["unghost"], PARTS["unghost"].describe(inherited=True))


def test_a_new_name_may_require_arguments():
    assert breaks({}, describing.function("forget_about", lambda request, *, judge: None)) == []


def test_a_renamed_field_is_a_break():
    before = dataclasses.make_dataclass("Hold", ["id", "covers"])
    after = dataclasses.make_dataclass("Hold", ["id", "scope"])
    assert "Hold.covers is gone" in exported("Hold", before, after)


def test_an_enum_s_new_value_is_a_break():
    before = enum.StrEnum("Status", {"ERASED": "erased"})
    after = enum.StrEnum("Status", {"ERASED": "gone", "HELD": "held"})
    assert exported("Status", before, after) == ["Status.ERASED has lost: value 'erased'"]


def test_an_error_s_lost_base_is_a_break():
    before = type("Invalid", (unghost.Error, ValueError), {})
    after = type("Invalid", (unghost.Error,), {})
    assert exported("Invalid", before, after) == ["Invalid has lost: is ValueError"]


def test_another_package_s_members_are_not_recorded():
    class Store(UserDict):
        def forget(self): ...

    assert list(describing.members("Store", Store, inherited=False)) == ["Store.forget()"]


def test_an_override_may_give_way_to_the_inherited_method():
    class Before(UserDict):
        def copy(self): ...

    class After(UserDict): ...

    assert exported("Store", Before, After) == []


# Parameters


def write(key, value, *, ttl=None): ...


@pytest.mark.parametrize(
    "later",
    [
        lambda key, value, namespace=(), *, ttl=None: None,
        lambda key, value, *, subjects=(), ttl=None: None,
        lambda key, value, ttl=None: None,
        lambda key, value=None, *, ttl=None: None,
    ],
    ids=["one at the end", "a keyword", "a keyword by position", "no longer required"],
)
def test_a_function_may_take_more(later):
    assert exported("write", write, later) == []


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (lambda key, value: None, "write(ttl) is gone"),
        (lambda name, value, *, ttl=None: None, "write(key) is gone"),
        (lambda value, key, *, ttl=None: None, "write(key) has lost: position 1"),
        (lambda key, *, value, ttl=None: None, "write(value) has lost: position 2"),
        (lambda key, /, value, *, ttl=None: None, "write(key) has lost: by name"),
        (lambda key, value, *, ttl="30d": None, "write(ttl) has lost: default None"),
        (lambda key, value, *, ttl: None, "write(ttl) is newly required"),
        (lambda key, value, *, subjects, ttl=None: None, "write(subjects) is newly required"),
    ],
)
def test_any_other_change_to_its_parameters_is_a_break(later, expected):
    assert expected in exported("write", write, later)


def test_a_function_that_must_now_be_awaited_is_a_break():
    async def later(key, value, *, ttl=None): ...

    assert exported("write", write, later) == ["write() has lost: function"]


def forget_with(options):
    def forget(key, **options: Unpack[options]): ...

    return forget


def test_unpacked_options_count_as_keywords():
    class Before(TypedDict, total=False):
        purge: bool

    class After(TypedDict, total=False):
        reference: Required[str]

    found = exported("forget", forget_with(Before), forget_with(After))
    assert found == ["forget(purge) is gone", "forget(reference) is newly required"]


# Commands

Yes = Annotated[bool, typer.Option("--yes", "-y")]
Home = Annotated[str, typer.Option(envvar="HOME_DIR")]


def commands(drop):
    keys, app = typer.Typer(), typer.Typer(add_completion=False)
    keys.command("drop")(drop)
    app.add_typer(keys, name="keys")
    return describing.commands(app)


def released(mirror: str, folder: str, yes: Yes = False, home: Home = "."): ...
def extended(mirror: str, folder: str, gone: bool = False, yes: Yes = False, home: Home = "."): ...
def without_flag(mirror: str, folder: str, home: Home = "."): ...
def without_short_flag(mirror: str, folder: str, yes: bool = False, home: Home = "."): ...
def without_variable(mirror: str, folder: str, yes: Yes = False, home: str = "."): ...
def swapped(folder: str, mirror: str, yes: Yes = False, home: Home = "."): ...
def with_argument(mirror: str, folder: str, reason: str, yes: Yes = False, home: Home = "."): ...
def with_required_option(mirror: str, folder: str, home: Home, yes: Yes = False): ...


def test_a_command_may_gain_a_flag():
    assert breaks(commands(released), commands(extended)) == []


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (without_flag, "--yes is gone"),
        (without_short_flag, "-y is gone"),
        (without_variable, "--home has lost: from $HOME_DIR"),
        (swapped, "<1> has lost: called MIRROR"),
        (with_argument, "<3> is newly required"),
        (with_required_option, "--home is newly required"),
    ],
)
def test_any_other_change_to_a_command_is_a_break(later, expected):
    assert f"unghost keys drop {expected}" in breaks(commands(released), commands(later))


# Tools


def tool(name="read", inputs=("key", "ttl"), required=("key",), outputs=("value",), kind="string"):
    def schema(names):
        return {"properties": {each: {"type": kind} for each in names}}

    takes = schema(inputs) | {"required": required}
    return SimpleNamespace(name=name, input_schema=takes, output_schema=schema(outputs))


def test_a_server_may_gain_tools_inputs_and_outputs():
    later = [tool(inputs=["key", "ttl", "limit"], outputs=["value", "cautions"]), tool("find")]
    assert breaks(describing.tools([tool()]), describing.tools(later)) == []


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (tool("find"), "read() is gone"),
        (tool(inputs=["key"]), "read(ttl) is gone"),
        (tool(required=["key", "ttl"]), "read(ttl) is newly required"),
        (tool(outputs=[]), "read().value is gone"),
        (tool(kind="integer"), "read(key) has lost: takes string"),
        (tool(kind=["string", "null"]), "read().value has lost: never null"),
    ],
)
def test_any_other_change_to_a_tool_is_a_break(later, expected):
    assert expected in breaks(describing.tools([tool()]), describing.tools([later]))


# Recording


def test_a_recorded_surface_loads_as_it_was_described(tmp_path):
    file = surface.record("next", tmp_path, {"unghost": PARTS["unghost"]})
    assert surface.load(file) == {"unghost": PARTS["unghost"].describe(inherited=False)}


def test_a_release_is_never_recorded_again(tmp_path):
    surface.record("next", tmp_path, {"one": Part(lambda inherited: {"name": {"class"}})})
    with pytest.raises(FileExistsError):
        surface.record("next", tmp_path, {})
    assert surface.load(tmp_path / "surface-next.txt") == {"one": {"name": {"class"}}}
