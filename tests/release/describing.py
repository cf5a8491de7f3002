"""The public surface of the checked-out code, as the items and facts that `surface` compares.

Nothing here names a private module or attribute, so moving or renaming one changes no item.
"""

import dataclasses
import enum
import inspect
import io
import re
import sys
import tempfile
import tomllib
import typing
from collections.abc import Callable
from contextlib import ExitStack, closing, redirect_stdout, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

from typer.core import TyperCommand, TyperGroup

import unghost
import unghost.cli
import unghost.report
import unghost.testing

from support import ROOT

# Calls return these, and their constructors take values that only unghost can make.
_NOT_CONSTRUCTED = {"AsyncMemory", "Memory", "Receipt", "Report"}
_PROTOCOLS = {"__aenter__", "__aexit__", "__await__", "__call__", "__enter__", "__exit__", "__iter__"}


# The library


def function(label, call, *, skip=0):
    """Describe a callable and its parameters, without the first `skip` of them."""
    items = {f"{label}()": {"async function" if inspect.iscoroutinefunction(call) else "function"}}
    for position, parameter in enumerate(list(inspect.signature(call).parameters.values())[skip:], 1):
        if parameter.kind is parameter.VAR_POSITIONAL:
            items[f"{label}(*)"] = {f"position {position}"}
        elif parameter.kind is parameter.VAR_KEYWORD:
            items |= _options(label, call, parameter.annotation)
        elif not parameter.name.startswith("_"):
            items[f"{label}({parameter.name})"] = _parameter(parameter, position)
    return items


def _parameter(parameter, position):
    facts = set()
    if parameter.kind is not parameter.KEYWORD_ONLY:
        facts.add(f"position {position}")
    if parameter.kind is not parameter.POSITIONAL_ONLY:
        facts.add("by name")
    if parameter.default is parameter.empty:
        facts.add("required")
    elif type(parameter.default) in (type(None), bool, int, float, str) or parameter.default == ():
        facts.add(f"default {parameter.default!r}")
    return facts


def _options(label, call, annotation):
    """Describe `**options: Unpack[Options]` as the keywords that it stands for."""
    if isinstance(annotation, str):
        annotation = eval(annotation, inspect.unwrap(call).__globals__)
    if typing.get_origin(annotation) is not typing.Unpack:
        return {f"{label}(**)": set()}
    [options] = typing.get_args(annotation)
    return {
        f"{label}({name})": {"by name", "required"} if name in options.__required_keys__ else {"by name"}
        for name in options.__annotations__
    }


def members(label, cls, *, inherited, instance=None):
    """Describe a class's fields, properties and methods, and the attributes that this instance was given.

    What another package's base class provides changes with that package, so it is never recorded. It counts when
    checking, with `inherited`, since dropping an override breaks nobody.
    """
    classes = cls.__mro__ if inherited else [each for each in cls.__mro__ if _package(each) == _package(cls)]
    names = {name for each in classes for name in vars(each)} | set(getattr(instance, "__dict__", ()))
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    items = {}
    for name in sorted(name for name in names if not name.startswith("_") or name in _PROTOCOLS):
        member, item = inspect.getattr_static(cls, name, None), f"{label}.{name}"
        if name in _PROTOCOLS:
            items[item] = {"protocol"}
        elif name in getattr(cls, "__members__", ()):
            items[item] = {f"value {cls[name].value!r}"}
        elif inspect.isfunction(member):
            items |= function(item, member, skip=1)
        elif isinstance(member, staticmethod | classmethod) and inspect.isfunction(member.__func__):
            items |= function(item, getattr(cls, name))
        else:
            items[item] = {"attribute"}
    return items


def _package(cls):
    return cls.__module__.partition(".")[0]


def _bases(cls, inherited):
    """Name the bases that a program can catch or test for: public errors, built-in types and a framework's classes."""
    frameworks = [base for base in cls.__bases__ if _package(base) not in (_package(cls), "enum", "msgspec", "typing")]
    return {
        f"is {base.__name__}"
        for base in cls.__mro__[1:-1]
        if inherited or base in frameworks or _package(base) == "builtins" or base.__name__ in unghost.__all__
    }


def exported(name, value, *, inherited, instance=None):
    if not inspect.isclass(value):
        return function(name, value) if callable(value) else {name: {"attribute"}}
    items = {name: {"class", *_bases(value, inherited)}}
    if name not in _NOT_CONSTRUCTED and not issubclass(value, enum.Enum):
        with suppress(ValueError):  # An exception with the built-in constructor has no signature.
            items |= function(name, value)
    return items | members(name, value, inherited=inherited, instance=instance)


def module(path, *, inherited, names=None):
    imported, items = import_module(path), {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        for name in sorted(names or imported.__all__):
            value = getattr(imported, name)
            instance = _instance(name, value, folder, stack)
            items |= exported(name, value, inherited=inherited, instance=instance)
    return items


def _instance(name, cls, folder, stack):
    """Make an instance of a class whose constructor sets public attributes, and return None for any other."""
    match name:
        case "FakeClock" | "LaggingShard":
            return cls()
        case "DamagedRecord":
            return cls("A message.")
        case "ErasureRetentionViolation" | "ForgetVerificationError":
            return cls(unghost.Verdict(unghost.Status.GHOST, (), "A summary."))
        case "GuardedStore":
            from langgraph.store.memory import InMemoryStore

            return stack.enter_context(cls(InMemoryStore(), home=folder))
        case "UnghostSession":
            return cls("chat", stack.enter_context(unghost.open(folder)), subjects=["alice"])
    return None


def returned(*, inherited):
    """Describe the types that are not exported, each under an expression that gives one."""
    items = {}
    with tempfile.TemporaryDirectory() as folder:
        for label, value in _returned_values(Path(folder)).items():
            items |= members(label, type(value), inherited=inherited)
    return items


def _returned_values(folder):
    with unghost.open(folder / "home") as memory, closing(unghost.aopen(folder / "home")) as opening:
        memory.write("key", "value")
        plan = memory.forget("key", dry_run=True)
        memory.forget("key")
        memory.hold(subject="alice", reference="CASE-1")
        report = unghost.report.write(memory, folder / "report.json")
        return {
            "aopen()": opening,
            "Memory.doctor()[0]": memory.doctor()[0],
            "Memory.holds()[0]": memory.holds()[0],
            "Memory.import_backend()": memory.import_backend(unghost.testing.LaggingShard()),
            "Memory.import_file()": memory.import_file(io.BytesIO(b'{"key": "other", "value": 1}')),
            "Memory.sweep()": memory.sweep(),
            "Plan.steps[0]": plan.steps[0],
            "Report.holds[0]": report.holds[0],
            "Report.ledger": report.ledger,
            "Report.ledger.checks[0]": report.ledger.checks[0],
            "Report.ledger.checks[0].result": report.ledger.checks[0].result,
            "Report.request_totals['erased']": report.request_totals["erased"],
            "Report.requests[0]": report.requests[0],
            "Report.requests[0].outcome": report.requests[0].outcome,
            "Report.shadows": report.shadows,
            "Report.time_to_erasure": report.time_to_erasure,
            "Report.time_to_erasure.bands[0]": report.time_to_erasure.bands[0],
        }


# The command line


class _HelpWanted(BaseException):
    """Carries a command and its context out of the entry point, past every handler of errors."""


def commands(main, words=("unghost",)):
    """Describe a command and those below it.

    Each is caught as the entry point is about to print its help. So it does not matter how the entry point finds or
    loads its commands, or how the help is laid out.
    """

    def catch(command, context):
        raise _HelpWanted(command, context)

    with (
        mock.patch.object(sys, "argv", [*words, "--help"]),
        mock.patch.object(TyperCommand, "get_help", catch),
        mock.patch.object(TyperGroup, "get_help", catch),
        redirect_stdout(io.StringIO()),
    ):
        try:
            main()
        except _HelpWanted as wanted:
            command, context = wanted.args
    label = " ".join(words)
    items = {label: {"command"}}
    parameters = command.get_params(context)
    for position, argument in enumerate((each for each in parameters if each.param_type_name == "argument"), 1):
        shown = re.findall(r"[\w-]+", (argument.metavar or argument.name).upper())
        items[f"{label} <{position}>"] = {f"called {word}" for word in shown} | _command_parameter(argument)
    for option in (each for each in parameters if each.param_type_name == "option"):
        spellings = [*option.opts, *option.secondary_opts]
        facts = {"flag" if option.is_flag else "takes a value", *_command_parameter(option)}
        for spelling in spellings:
            items[f"{label} {spelling}"] = facts | {f"also {other}" for other in spellings if other != spelling}
    if isinstance(command, TyperGroup):
        for name in sorted(command.list_commands(context)):
            items |= commands(main, (*words, name))
    return items


def _command_parameter(parameter):
    variables = [parameter.envvar] if isinstance(parameter.envvar, str) else parameter.envvar or []
    facts = {f"from ${variable}" for variable in variables}
    if parameter.required:
        facts.add("required")
    elif type(parameter.default) in (int, float, str):
        facts.add(f"default {parameter.default!r}")
    # An option with a callback may collect its values only to refuse a second one.
    if parameter.nargs == -1 or (parameter.multiple and not parameter.callback):
        facts.add("repeatable")
    return facts


def packaging():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = {f"unghost[{name}]": {"extra"} for name in sorted(project["optional-dependencies"])}
    return extras | {name: {"script"} for name in project["scripts"]}


# The MCP server


def tools(listed):
    """Describe each tool's inputs as `tool(input)`, and the fields of its answer as `tool().field`."""
    items = {}
    for tool in sorted(listed, key=lambda tool: tool.name):
        items[f"{tool.name}()"] = {"tool"}
        for name, schema in tool.input_schema.get("properties", {}).items():
            facts = {f"takes {kind}" for kind in _json_types(schema) - {"null"}}
            required = name in tool.input_schema.get("required", ())
            items[f"{tool.name}({name})"] = facts | {"required"} if required else facts
        items |= _answer(f"{tool.name}()", tool.output_schema or {})
    return items


def _answer(label, schema):
    items = {}
    for name, field in schema.get("properties", {}).items():
        facts = {"always there"} if name in schema.get("required", ()) else set()
        if kinds := _json_types(field):
            # One fact for all its types, since a client breaks when an answer gains one.
            facts.add(f"gives {' or '.join(sorted(kinds - {'null'}))}")
            if "null" not in kinds:
                facts.add("never null")
        items[f"{label}.{name}"] = facts
        items |= _answer(f"{label}.{name}", field) | _answer(f"{label}.{name}[0]", field.get("items", {}))
    return items


def _json_types(schema):
    stated = schema.get("type", ["string"] if "enum" in schema else [])
    return {stated} if isinstance(stated, str) else set(stated).union(*map(_json_types, schema.get("anyOf", ())))


def _list_tools(client):
    return client.list_tools()


def own_tools():
    from .mcp_client import over_stdio

    with tempfile.TemporaryDirectory() as home:
        return tools(over_stdio(_list_tools, home).tools)


def guarded_tools():
    from langgraph.store.sqlite import SqliteStore

    from .mcp_client import over_stdio

    with tempfile.TemporaryDirectory() as folder:
        with SqliteStore.from_conn_string(f"{folder}/store.db") as store:
            store.setup()
        options = ["--backend", f"langgraph+sqlite://{folder}/store.db", "--ns", "users/alice"]
        return tools(over_stdio(_list_tools, f"{folder}/home", *options).tools)


def http_route():
    from .mcp_client import over_http, serving_http

    with tempfile.TemporaryDirectory() as home, serving_http(home) as url:
        assert over_http(_list_tools, url).tools
    return {urlsplit(url).path: {"streamable HTTP", "takes the bearer token in $UNGHOST_MCP_TOKEN"}}


# All of it


@dataclasses.dataclass(frozen=True)
class Part:
    describe: Callable  # It takes `inherited`, as `members` does.
    needs: tuple[str, ...] = ()  # Optional packages.


def _module(path, *needs, names=None):
    return {path: Part(partial(module, path, names=names), needs)}


PARTS = {
    **_module("unghost"),
    **_module("unghost.backends.mem0", names=["wrap"]),
    **_module("unghost.integrations.anthropic", "anthropic"),
    **_module("unghost.integrations.langgraph", "langgraph.graph"),
    **_module("unghost.integrations.openai", "agents"),
    **_module("unghost.metrics"),
    **_module("unghost.report"),
    **_module("unghost.testing"),
    "returned types": Part(returned),
    "command line": Part(lambda inherited: commands(unghost.cli.main)),
    "packaging": Part(lambda inherited: packaging()),
    "MCP on an own store": Part(lambda inherited: own_tools(), ("mcp",)),
    "MCP on a guarded store": Part(lambda inherited: guarded_tools(), ("mcp", "langgraph.store.sqlite")),
    "MCP over HTTP": Part(lambda inherited: http_route(), ("mcp",)),
}
