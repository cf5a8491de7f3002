"""Making the mutants of a file's functions, and putting one into the running process."""

import ast
import copy
import gc
from collections import Counter
from pathlib import Path
from types import CodeType, FunctionType
from typing import NamedTuple

SWAPS = {
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
}
OPPOSITES = {"any": "all", "all": "any", "min": "max", "max": "min"}


class Mutant(NamedTuple):
    path: Path
    function: str
    lines: range
    index: int  # Of the node, in the order of `ast.walk`.
    replacement: ast.AST
    change: str


def _variants(node):
    """Each wrong form of this node, with the part that must run for it to matter, and how to name it."""
    match node:
        case ast.If(test=test) | ast.IfExp(test=test):
            for always in (False, True):
                yield _with(node, test=ast.Constant(always)), test, f"if {ast.unparse(test)} => {always}"
        case ast.BoolOp(values=values):
            for dropped in values:
                rest = [value for value in values if value is not dropped]
                yield _with(node, values=rest) if rest[1:] else rest[0], node, f"without {ast.unparse(dropped)}"
        case ast.comprehension(ifs=[test]):
            yield _with(node, ifs=[]), test, f"without filter {ast.unparse(test)}"
        case ast.Expr(value=ast.Call()) | ast.AugAssign() | ast.Assign(targets=[ast.Attribute() | ast.Subscript()]):
            yield ast.Pass(), node, f"without {ast.unparse(node)}"
        case ast.Compare(ops=[op]) if type(op) in SWAPS:
            yield (new := _with(node, ops=[SWAPS[type(op)]()])), node, f"now {ast.unparse(new)}"
        case ast.BinOp(op=op) if type(op) in SWAPS:
            yield (new := _with(node, op=SWAPS[type(op)]())), node, f"now {ast.unparse(new)}"
        case ast.Name(id=name) if name in OPPOSITES:
            yield _with(node, id=OPPOSITES[name]), node, f"{name} => {OPPOSITES[name]}"
        case ast.Constant(value=bool(value)):
            yield ast.Constant(not value), node, f"{value} => {not value}"


def _with(node, **fields):
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _functions(tree):
    for node in tree.body:
        if isinstance(node, ast.FunctionDef):
            yield node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from ((f"{node.name}.{name}", method) for name, method in _functions(node))


def mutants(path):
    """Only functions' bodies are changed, since a module's tables are built before a mutant is put in."""
    tree, seen = ast.parse(path.read_text()), Counter()
    owners = {node: name for name, function in _functions(tree) for line in function.body for node in ast.walk(line)}
    for index, node in enumerate(ast.walk(tree)):
        for replacement, part, change in _variants(node) if node in owners else ():
            seen[name := (owners[node], change)] += 1
            numbered = f"{change} #{seen[name]}" if seen[name] > 1 else change
            yield Mutant(path, owners[node], range(part.lineno, part.end_lineno + 1), index, replacement, numbered)


def _codes(code):
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes(constant)


def loaded_functions():
    return [each for each in gc.get_objects() if type(each) is FunctionType and "unghost" in (each.__module__ or "")]


def install(mutant, functions):
    tree = ast.parse(mutant.path.read_text())
    target = list(ast.walk(tree))[mutant.index]

    class Replacing(ast.NodeTransformer):
        def visit(self, node):
            if isinstance(node, ast.FunctionDef) and "super()" in ast.unparse(node):
                node.body.append(ast.Expr(ast.Name("__class__", ast.Load())))  # Its closure must stay the same.
            return mutant.replacement if node is target else self.generic_visit(node)

    module = compile(ast.fix_missing_locations(Replacing().visit(tree)), str(mutant.path), "exec")
    codes = {code.co_firstlineno: code for code in _codes(module) if code.co_qualname == mutant.function}
    wanted = (str(mutant.path), mutant.function)
    found = [each for each in functions if (each.__code__.co_filename, each.__code__.co_qualname) == wanted]
    assert found, wanted
    for function in found:
        function.__code__ = codes[function.__code__.co_firstlineno]
