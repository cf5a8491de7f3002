"""Before anything is destroyed: showing what would go, and asking."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from unghost import Plan, Receipt, Ref, Step
from unghost.cli import output
from unghost.errors import InvalidInput
from unghost.wording import counted

_NAMED, _MENTIONS = 3, 20  # The others are in the JSON.


class Asking(NamedTuple):
    dry_run: bool
    yes: bool
    as_json: bool


def carry_out(
    plan: Callable[[], Plan],
    run: Callable[[], Receipt],
    asking: Asking,
    show_near_misses: Callable[[Sequence[Ref]], None] = lambda refs: None,
) -> Receipt:
    """Ask if that is needed, run the forget, and print and return its receipt. A dry run prints the plan and exits."""
    dry_run, yes, as_json = asking
    if dry_run or not yes:
        with output.working("Looking"):
            planned = plan()
        if dry_run:
            show(planned, as_json)
            show_near_misses(planned.near_misses)
            output.finish(ok=True)
        confirm(planned.count, question(planned))
    with output.working("Forgetting"):
        receipt = run()
    output.print_receipt(receipt, as_json)
    show_near_misses(receipt.near_misses)
    return receipt


def question(plan: Plan) -> str:
    cautions = "".join(f" {caution.reason}" for caution in plan.cautions)
    notes = "".join(f" In {store.name}: {note}" for store in plan.stores for note in store.notes)
    return output.harmless(f"This {_doing(plan, 'forgets', 'redacts')} for good.{_waiting(plan)}{notes}{cautions}")


def confirm(count: int, question: str) -> None:
    if count > 1:
        ask(question)


def ask(question: str, declined: str = "Nothing was forgotten.") -> None:
    if not sys.stdin.isatty():
        raise InvalidInput(f"{question} Add --yes to go on.")
    print(f"{question} Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        output.note(declined)
        output.finish(ok=False)


def show(plan: Plan, as_json: bool) -> None:
    if as_json:
        lists = {"records": plan.records, "steps": list(map(_step_json, plan.steps)), "near_misses": plan.near_misses}
        lists |= {"cautions": plan.cautions} | ({"stores": plan.stores} if plan.stores else {})
        output.print_json({"dry_run": True, "count": plan.count, **msgspec.to_builtins(lists)})
        return
    if plan.stores:
        _show_stores(plan)
    else:
        named = {step.ref.id: _name(step) for step in plan.steps}
        rows = [(step.action, _name(step), _why(step, named)) for step in plan.steps]
        output.short_table(("Would", "Record", "Why"), rows)
    print(f"Would {_doing(plan, 'forget', 'redact')}.{_waiting(plan)} Nothing was changed.")
    output.print_cautions(plan.cautions)


def _show_stores(plan: Plan) -> None:
    rows = []
    for store in plan.stores:
        names = [_name(step) + " (held)" * step.held for step in plan.steps if step.store == store.name]
        rows.append((store.name, "unknown" if store.problem else f"{store.count:,}", _some(names, _NAMED)))
    output.table(("Store", "Count", "Records"), rows)
    print()
    for line in remarks(plan):
        print(output.harmless(line))


def remarks(plan: Plan) -> Iterator[str]:
    """Say what each store of a stores file adds to the records that go."""
    for store in plan.stores:
        yield from (f"{store.name}: {note}" for note in store.notes)
        if store.problem:
            yield f"{store.name} cannot be asked, so its row would stay open. {store.problem}"
        if store.mentions:
            have = f"{counted(len(store.mentions), 'record')} of others with one of the person's texts"
            yield f"{store.name} has {have}: {_some(store.mentions, _MENTIONS)}"


def _some(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _doing(plan: Plan, forget: str, redact: str) -> str:
    redacted = sum(step.action == "redact" for step in plan.steps)
    parts = [f"{redact} {counted(redacted, 'record')}"] if redacted else []
    if plan.count > redacted or not parts:
        parts.append(f"{forget} {counted(plan.count - redacted, 'record')}")
    return " and ".join(parts)


def _waiting(plan: Plan) -> str:
    held = sum(step.held for step in plan.steps)
    return f" A legal hold keeps {held:,} stored until its release." if held else ""


def _name(step: Step) -> str:
    return step.ref.id if step.key is None else "/".join((*(step.namespace or ()), step.key))


def _why(step: Step, named: dict[str, str]) -> str:
    source = step.derived_from
    why = "matches" if source is None else f"derived from {named.get(source, source)}"
    return f"{why}; held" if step.held else why


def _step_json(step: Step) -> dict[str, Any]:
    names = {"namespace": step.namespace, "key": step.key} | ({"store": step.store} if step.store else {})
    why = {"action": step.action, "derived_from": step.derived_from, "held": step.held}
    return {"id": step.ref.id, "version": step.ref.version, **names, **why}
