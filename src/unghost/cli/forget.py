"""The commands `forget`, `redact` and `unblock`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, NamedTuple

import typer

from unghost import Guard, Memory, Plan, Receipt, Ref, documents
from unghost.cli import options, output, people, plans
from unghost.cli.bulk.run import forget_from
from unghost.cli.bulk.sheet import Choice
from unghost.cli.options import Setup, given_once, only, open_memory, read_file
from unghost.errors import DamagedRecord, InvalidInput, receipt_of
from unghost.guard import requests
from unghost.rules import names
from unghost.rules.vocabulary import Status
from unghost.wording import counted

_From = Annotated[
    list[str] | None,
    typer.Option("--from", metavar="CSV", callback=given_once, help="Forget each subject in this file."),
]
_Result = Annotated[str | None, typer.Option(metavar="FILE", help="With --from. Default: NAME.result.csv beside it.")]
_Column = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", callback=given_once, help="With --from: the subjects' column. Default: subject."),
]
_Where = Annotated[
    list[str] | None, typer.Option(metavar="COLUMN=VALUE", help="With --from: only the rows that have it. Repeatable.")
]
_Mentions = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="Redact this text. Repeatable. With -, a line of input each.")
]
_About = Annotated[
    list[str] | None,
    typer.Option(metavar="TEXT", callback=given_once, help="Describe a fact, and choose among what may reveal it."),
]
_Embed = Annotated[
    str | None,
    typer.Option(metavar="local|DIR", help="With --about: rank by meaning too, with a model on this machine."),
]
_Everywhere = Annotated[bool, typer.Option("--everywhere", help="Look for --mentions or --about in every record.")]
_Whole = Annotated[bool, typer.Option("--whole", help="Forget the whole of each record with a mention.")]
_MaxRecords = Annotated[int | None, typer.Option(min=1, metavar="N", help="Refuse if --mentions reaches more.")]
_AllowShort = Annotated[bool, typer.Option("--allow-short", help="Accept --mentions that may match by chance.")]

_MoreKeys = Annotated[list[str] | None, typer.Argument(metavar="[KEY]...", help="More records, under one receipt.")]
_Filter = Annotated[
    list[str] | None,
    typer.Option("--filter", metavar="JSON", callback=given_once, help="Only the records whose fields are so."),
]
_Before = Annotated[
    list[str] | None,
    typer.Option(metavar="TIME", callback=given_once, help="Only what was last written before 2030-01-31T09:00Z, say."),
]

_MAX_INPUT = 1 << 20
_SHOWN = 20
_ONLY_THE_ROOT = "Only the root namespace was searched. Name another with --ns."


def forget(
    key: Annotated[str | None, typer.Argument(help="One record. Without it, all of --ns or --subject.")] = None,
    more: _MoreKeys = None,
    ns: options.Namespace = None,
    subject: options.Subject = None,
    fields: _Filter = None,
    before: _Before = None,
    source: _From = None,
    result: _Result = None,
    column: _Column = None,
    where: _Where = None,
    mentions: _Mentions = None,
    about: _About = None,
    embed: _Embed = None,
    everywhere: _Everywhere = False,
    whole: _Whole = False,
    max_records: _MaxRecords = None,
    allow_short: _AllowShort = False,
    reference: options.Reference = None,
    idempotency_token: options.Token = None,
    block: Annotated[bool, typer.Option("--block", help="Refuse later writes until `unblock`.")] = False,
    dry_run: options.DryRun = False,
    yes: options.Yes = False,
    backend: options.Backend = None,
    stores_file: options.StoresFile = None,
    ids: people.Ids = None,
    also: people.Also = None,
    theirs: people.Theirs = None,
    purge: options.Purge = False,
    backup: options.Backup = None,
    no_backups: options.NoBackups = False,
    max_wait_ms: options.Wait = 2000,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Forget a record, a namespace, people, a text or a fact, for good.

    What was derived from them goes too. --from takes a CSV file with a `subject` column and optionally a `reference`
    column, and is safe to run again. A file that also lists other or unverified requests is refused until --where
    picks its rows. With --json it prints the signed receipt. An incomplete forget exits with 1.

    Examples:
      unghost forget tz --ns users/alice
      unghost forget --ns users/alice --dry-run
      unghost forget --subject alice --reference DSR-1042 --yes --json > receipt.json
      unghost forget --ns users/alice --filter '{"kind": "draft"}' --before 2030-01-31T00:00Z
      unghost forget --mentions '555 0142 998' --subject alice
      unghost forget --about 'her diabetes' --subject alice
      unghost forget --subject u1041 --stores stores.toml --id email=ann@example.com --reference DSR-7 --purge
      unghost forget --from requests.csv
      unghost forget --from all.csv --column email --where type=delete --where verified=yes
      unghost forget --ns users/alice --backend redis://localhost:6379 --purge --no-backups
    """
    target, file = Target(key, only(ns), only(subject)), only(source)
    asking = plans.Asking(dry_run, yes, as_json)
    stores = Setup(home, keys, backend, purge, backup, no_backups, max_wait_ms, only(stores_file))
    if more or fields or before:
        searching = (mentions, about, embed, everywhere, whole, max_records, allow_short)
        if _given(*searching, file, result, column, where, block, backend, stores.file, ids, also, theirs):
            raise InvalidInput("Several KEYs, --filter and --before work on the home, with nothing else to forget.")
        several = Several(target, more or [], only(fields), only(before))
        output.finish(several.forget(stores, reference, idempotency_token, asking).complete)
    if (stores.file is None or file is not None) and _given(ids, also, theirs):
        raise InvalidInput("--id, --also and --theirs go with --subject and --stores. A sheet has columns for them.")
    if stores.file is not None:
        others = (
            key,
            ns,
            mentions,
            about,
            embed,
            everywhere,
            whole,
            max_records,
            allow_short,
            idempotency_token,
            block,
        )
        if _given(*others) or (file is None) == (subject is None):
            raise InvalidInput("--stores takes either --subject or --from, and nothing else to forget.")
        if file is None and not _given(result, column, where):
            request = {"subject": target.subject, "ids": people.ids_in(ids), "also": also, "theirs": theirs}
            output.finish(people.forget(stores, request | {"reference": reference}, asking).complete)
    if about:
        from unghost.cli.about import About  # It loads the patterns of mentions, which are slow.

        if _given(key, file, result, column, where, mentions, whole, max_records, allow_short, block, backend):
            raise InvalidInput("--about takes one of --ns, --subject and --everywhere, and nothing else to forget.")
        fact = About(about[0], target.ns, target.subject, everywhere, embed)
        output.finish(fact.forget(stores, reference, idempotency_token, asking).complete)
    if embed is not None:
        raise InvalidInput("--embed goes with --about.")
    if not mentions and _given(everywhere, whole, max_records, allow_short):
        raise InvalidInput("--everywhere, --whole, --max-records and --allow-short go with --mentions.")
    if file is not None:
        if _given(*target, mentions, idempotency_token):
            raise InvalidInput("--from takes no KEY, --ns, --subject, --mentions or --idempotency-token.")
        choice = Choice(column[0] if column else "subject", where or (), reference)
        output.finish(forget_from(file, result, choice, block, stores, asking))
    if result is not None:
        raise InvalidInput("--result goes with --from.")
    if column or where:
        raise InvalidInput("--column and --where go with --from.")
    if mentions:
        if _given(key, block, backend):
            raise InvalidInput("--mentions takes no KEY, --block or --backend.")
        asked = Mentions(mentions, target.ns, target.subject, everywhere, whole, max_records, allow_short)
        output.finish(asked.forget(stores, reference, idempotency_token, asking).complete)
    output.finish(target.forget(stores, reference, idempotency_token, block, asking).complete)


def unblock(
    ns: options.Namespace = None,
    subject: options.Subject = None,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Allow writes again after `forget --block`.

    If that name was not blocked, it exits with 1.

    Examples:
      unghost unblock --subject alice
    """
    with open_memory(home, keys) as memory:
        lifted = memory.unblock(namespace=only(ns), subject=only(subject))
    if as_json:
        output.print_json({"unblocked": lifted})
    else:
        print("Unblocked." if lifted else "There was no block on that name.")
    output.finish(lifted)


def _given(*options: object) -> bool:
    """Whether any of these options was given. An empty text counts."""
    return any(option is not None and option is not False for option in options)


class Target(NamedTuple):
    """The key, namespace or subject that a command names.

    Each is compared with None throughout: an empty KEY must be refused, not read as "the whole namespace".
    """

    key: str | None
    ns: str | None
    subject: str | None

    def forget(
        self, stores: Setup, reference: str | None, token: str | None, block: bool, asking: plans.Asking
    ) -> Receipt:
        self._check(block, foreign=bool(stores.backends))
        how: dict[str, object] = {"block": True} if block else {}
        if stores.backends:
            requests.signed_as(self._request(), reference, token)  # Refuses bad names before a home is made.
            how = {"purge": stores.purge, "max_wait_ms": stores.max_wait_ms}
        with stores.opened() as (memory, guard):
            call = partial(self.call(guard or memory), reference=reference, idempotency_token=token, **how)
            receipt = plans.carry_out(partial(call, dry_run=True), partial(receipt_of, call), asking)
        if receipt.status is Status.ABSENT and self.key is not None and self.ns is None:
            output.note(_ONLY_THE_ROOT)
        return receipt

    def _check(self, block: bool, foreign: bool) -> None:
        if self == (None, None, None):
            raise InvalidInput("Name what to forget: a KEY, --ns, --subject, --mentions, --about or --from.")
        if self.subject is not None and (self.key, self.ns) != (None, None):
            raise InvalidInput("--subject forgets that subject everywhere, so it takes no KEY and no --ns.")
        if block and (foreign or self.key is not None):
            raise InvalidInput("--block goes with a namespace or a subject, not with a KEY or --backend.")

    def call(self, store: Memory | Guard) -> Callable[..., Any]:
        if self.subject is not None:
            return partial(store.forget_subject, self.subject)
        if self.key is not None:
            return partial(store.forget, self.key, namespace=self.ns)
        return partial(store.forget_namespace, self.ns)

    def _request(self) -> requests.Request:
        if self.subject is not None:
            return requests.for_subject(self.subject)
        return requests.for_namespace(self.ns) if self.key is None else requests.for_keys([self.key], self.ns)


class Several(NamedTuple):
    """A list of keys, or a condition."""

    target: Target
    more: list[str]
    fields: str | None
    before: str | None

    def forget(self, stores: Setup, reference: str | None, token: str | None, asking: plans.Asking) -> Receipt:
        key, ns, subject = self.target
        if key is not None and _given(subject, self.fields, self.before):
            raise InvalidInput("A KEY takes no --subject, --filter or --before.")
        conditions = None if self.fields is None else documents.parse(self.fields, "The filter", _MAX_INPUT)
        if self.fields is not None and conditions is None:  # It would be taken for no filter at all.
            raise InvalidInput("The filter must be a JSON object of fields and what they must be.")
        with stores.opened() as (memory, _):
            call: Callable[..., Any]
            if key is None:
                call = partial(memory.forget_matching, subject=subject, filter=conditions, before=self.before)
            else:
                call = partial(memory.forget_many, [key, *self.more])
            run: Callable[..., Any] = partial(call, namespace=ns, reference=reference, idempotency_token=token)
            if key is not None:
                self._show_misses([key, *self.more], run(dry_run=True))
            return plans.carry_out(partial(run, dry_run=True), run, asking, partial(_show_near_misses, memory, ns))

    def _show_misses(self, keys: list[str], plan: Plan) -> None:
        """Name the keys that find nothing, since the others' `erased` would pass for theirs too."""
        if plan.count and not plan.steps:  # The token was used before.
            return
        namespace = names.namespace(self.target.ns)
        found = {step.key for step in plan.steps if step.namespace == namespace}
        missed = [key for key in dict.fromkeys(keys) if names.name(key, "A key") not in found]
        if not missed:
            return
        output.note(f"No live record was found for {counted(len(missed), 'key')}:")
        for key in missed[:_SHOWN]:
            output.note(f"  {output.harmless(key)}")
        if len(missed) > _SHOWN:
            output.note(f"  ... and {len(missed) - _SHOWN:,} more.")
        if not namespace:
            output.note(_ONLY_THE_ROOT)


@dataclass(frozen=True)
class Mentions:
    texts: list[str]
    ns: str | None
    subject: str | None
    everywhere: bool
    whole: bool
    max_records: int | None
    allow_short: bool

    def forget(self, stores: Setup, reference: str | None, token: str | None, asking: plans.Asking) -> Receipt:
        if [self.ns is not None, self.subject is not None, self.everywhere].count(True) != 1:
            raise InvalidInput("Say where to look for --mentions, with one of --ns, --subject and --everywhere.")
        texts = [text for text in self.texts if text != "-"] + (_input_lines() if "-" in self.texts else [])
        where = {"namespace": self.ns, "subject": self.subject, "everywhere": self.everywhere}
        how = {"redact": not self.whole, "max_records": self.max_records, "allow_short": self.allow_short}
        with stores.opened() as (memory, _):
            call: Callable[..., Any] = memory.forget_mentions
            run = partial(call, texts, **where, **how, reference=reference, idempotency_token=token)
            return plans.carry_out(partial(run, dry_run=True), run, asking, partial(_show_near_misses, memory, self.ns))


def _show_near_misses(memory: Memory, ns: str | None, refs: Sequence[Ref]) -> None:
    if not refs:
        return
    try:
        records = memory.records(ns)
    except DamagedRecord as error:
        records = error.whole
    named = {record.ref.id: "/".join((*record.namespace, record.key)) for record in records}
    output.note(f"Near misses, which keep something close to what was asked for: {counted(len(refs), 'record')}.")
    for ref in refs[:_SHOWN]:
        output.note(f"  {output.harmless(named.get(ref.id, ref.id))}")
    if len(refs) > _SHOWN:
        output.note(f"  ... and {len(refs) - _SHOWN:,} more. --dry-run --json has all their ids.")


def _input_lines() -> list[str]:
    try:
        lines = documents.decode(read_file("-", _MAX_INPUT)).splitlines()
    except UnicodeError:
        lines = []
    if texts := [line.strip() for line in lines if line.strip()]:
        return texts
    raise InvalidInput("Standard input must be UTF-8, with a text on each line.")


def redact(
    key: str,
    fields: Annotated[list[str], typer.Argument(metavar="FIELD...", help="Such as phone, or address.street.")],
    ns: options.Namespace = None,
    reference: options.Reference = None,
    idempotency_token: options.Token = None,
    dry_run: options.DryRun = False,
    yes: options.Yes = False,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Remove fields from a record, for good, and keep the rest.

    The record's old key is destroyed, and what was derived from it is forgotten. With --json it prints the signed
    receipt. An incomplete redaction exits with 1.

    Examples:
      unghost redact profile phone address.street --ns users/alice
      unghost redact profile phone --ns users/alice --dry-run
    """
    with open_memory(home, keys) as memory:
        call: Callable[..., Any] = memory.redact
        run = partial(call, key, fields, namespace=only(ns), reference=reference, idempotency_token=idempotency_token)
        receipt = plans.carry_out(partial(run, dry_run=True), run, plans.Asking(dry_run, yes, as_json))
    if receipt.status is Status.ABSENT:
        output.note(f"Check the key and the fields{'' if ns else ', and name the namespace with --ns'}.")
    output.finish(receipt.complete)
