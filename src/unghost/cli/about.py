"""`forget --about`: a person at the terminal is the judge."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from unghost import Candidate, Memory, Receipt
from unghost.cli import options, output, plans
from unghost.errors import InvalidInput
from unghost.rules.mentions import Matcher

_HELP = (
    "Type the numbers of those that reveal it, as in `1 3-5`, and each goes whole. To take out only a value, type "
    "`=` and that text. An empty line ends a batch, and `q` gives up. Nothing is changed until you confirm."
)
_NUMBERS = re.compile(r"([0-9]{1,2})(?:-([0-9]{1,2}))?")
_MOST_SHOWN = 2000  # Characters of one candidate.

Pick = Candidate | str


@dataclass(frozen=True, repr=False)
class About:
    description: str
    ns: str | None
    subject: str | None
    everywhere: bool
    embed: str | None

    def forget(self, stores: options.Setup, reference: str | None, token: str | None, asking: plans.Asking) -> Receipt:
        if [self.ns is not None, self.subject is not None, self.everywhere].count(True) != 1:
            raise InvalidInput("Say where to look for --about, with one of --ns, --subject and --everywhere.")
        options.require_backend(stores.purge, stores.backup, stores.no_backups)
        output.note(_HELP)
        judge = _Person()
        with options.open_memory(stores.home, stores.keys, embed=self.embed) as memory:
            call = partial(self._call, memory, judge, reference, token)
            plan = call(dry_run=True)  # The forget is shown the same candidates, and gets the same answers.
            if asking.dry_run:
                plans.show(plan, asking.as_json)
                output.finish(ok=True)
            if plan.count and not asking.yes:
                plans.ask(plans.question(plan))
            receipt: Receipt = call(dry_run=False)
        output.print_receipt(receipt, asking.as_json)
        return receipt

    def _call(self, memory: Memory, judge: "_Person", reference: str | None, token: str | None, dry_run: bool) -> Any:
        forget: Callable[..., Any] = memory.forget_about
        where = {"namespace": self.ns, "subject": self.subject, "everywhere": self.everywhere}
        how = {"reference": reference, "idempotency_token": token, "dry_run": dry_run}
        return forget(self.description, judge=judge, embed_messages=True, **where, **how)


class _Person:
    """A judge that asks the person at the terminal about each candidate once."""

    def __init__(self) -> None:
        self._judged: set[str] = set()
        self._whole: set[str] = set()
        self._texts: dict[str, list[str]] = {}  # By the id of a candidate that has them.

    def __call__(self, description: str, batch: list[Candidate]) -> list[Pick]:
        if new := [each for each in batch if each.id not in self._judged]:
            self._ask(new)
            self._judged.update(each.id for each in new)
        whole: list[Pick] = [each for each in batch if each.id in self._whole]
        return whole + [text for each in batch for text in self._texts.get(each.id, ())]

    def _ask(self, batch: list[Candidate]) -> None:
        output.note("")
        for number, each in enumerate(batch, 1):
            where = "/".join((*each.namespace, *([] if each.role or not each.key else [each.key])))
            more = f" [{len(each.text) - _MOST_SHOWN:,} more characters]" if len(each.text) > _MOST_SHOWN else ""
            said = f"{where}{f', {each.role}' if each.role else ''}: {each.text[:_MOST_SHOWN]}{more}"
            output.note(f"{number:3}  {output.harmless(said)}")
        while line := _line():
            if problem := self._take(line, batch):
                output.note(problem)

    def _take(self, line: str, batch: list[Candidate]) -> str:
        """Note one line's answer, or return what is wrong with it."""
        if line.startswith("="):
            try:
                matcher = Matcher([text := line[1:].strip()])
            except InvalidInput as error:
                return str(error)
            if not (holder := next((each for each in batch if matcher.is_in(each.text)), None)):
                return "None of these has that text."
            self._texts.setdefault(holder.id, []).append(text)
            return ""
        parts = [_NUMBERS.fullmatch(part) for part in line.replace(",", " ").split()]
        ranges = [range(int(part[1]), int(part[2] or part[1]) + 1) for part in parts if part]
        if len(ranges) < len(parts) or not all(each and each[0] > 0 and each[-1] <= len(batch) for each in ranges):
            return f"Type numbers from 1 to {len(batch)}, `=` and a text, an empty line, or `q`."
        self._whole.update(batch[number - 1].id for each in ranges for number in each)
        return ""


def _line() -> str:
    print("> ", end="", file=sys.stderr, flush=True)
    line = sys.stdin.readline()
    if not line:
        raise InvalidInput(
            "The input ended before the last batch. --about needs a person to answer. Nothing was changed."
        )
    if line.strip().lower() in ("q", "quit"):
        output.note("Nothing was forgotten.")
        output.finish(ok=False)
    return line.strip()
