"""The `forget` command, which picks among a target, mentions and a file of requests; and `unblock`."""

from typing import Annotated

import typer

from unghost.cli import output, plans
from unghost.cli.backends import BackendOption, BackupOption, NoBackupsOption, PurgeOption, WaitOption
from unghost.cli.bulk.run import forget_from
from unghost.cli.mentions import Mentions
from unghost.cli.options import (
    DryRunOption,
    HomeOption,
    JsonOption,
    KeysOption,
    NamespaceOption,
    ReferenceOption,
    SubjectOption,
    TokenOption,
    YesOption,
    given_once,
    only,
    open_memory,
)
from unghost.cli.targets import Stores, Target
from unghost.errors import InvalidInput

_From = Annotated[
    list[str] | None,
    typer.Option("--from", metavar="CSV", callback=given_once, help="Forget each subject in this file."),
]
_Result = Annotated[str | None, typer.Option(metavar="FILE", help="With --from. Default: NAME.result.csv beside it.")]
_Mentions = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="Redact this text. Repeatable. With -, a line of input each.")
]
_Everywhere = Annotated[bool, typer.Option("--everywhere", help="Look for --mentions in every record.")]
_Whole = Annotated[bool, typer.Option("--whole", help="Forget the whole of each record with a mention.")]
_MaxRecords = Annotated[int | None, typer.Option(min=1, metavar="N", help="Refuse if --mentions reaches more.")]
_AllowShort = Annotated[bool, typer.Option("--allow-short", help="Accept --mentions that may match by chance.")]


def forget(
    key: Annotated[str | None, typer.Argument(help="One record. Without it, all of --ns or --subject.")] = None,
    ns: NamespaceOption = None,
    subject: SubjectOption = None,
    source: _From = None,
    result: _Result = None,
    mentions: _Mentions = None,
    everywhere: _Everywhere = False,
    whole: _Whole = False,
    max_records: _MaxRecords = None,
    allow_short: _AllowShort = False,
    reference: ReferenceOption = None,
    idempotency_token: TokenOption = None,
    block: Annotated[bool, typer.Option("--block", help="Refuse later writes until `unblock`.")] = False,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    backend: BackendOption = None,
    purge: PurgeOption = False,
    backup: BackupOption = None,
    no_backups: NoBackupsOption = False,
    max_wait_ms: WaitOption = 2000,
    home: HomeOption = None,
    keys: KeysOption = None,
    as_json: JsonOption = False,
) -> None:
    """Forget a record, a namespace, a subject, a list of subjects or a piece of text, for good.

    What was derived from them goes too. --from takes a CSV file with a `subject` column and optionally a `reference`
    column, and is safe to run again. With --json it prints the signed receipt. An incomplete forget exits with 1.

    Examples:
      unghost forget tz --ns users/alice
      unghost forget --ns users/alice --dry-run
      unghost forget --subject alice --reference DSR-1042 --yes --json > receipt.json
      unghost forget --mentions '555 0142 998' --subject alice
      unghost forget --from requests.csv
      unghost forget --ns users/alice --backend redis://localhost:6379 --purge --no-backups
    """
    target, file = Target(key, only(ns), only(subject)), only(source)
    asking = plans.Asking(dry_run, yes, as_json)
    stores = Stores(home, keys, backend, purge, backup, no_backups, max_wait_ms / 1000)
    if not mentions and _given(everywhere, whole, max_records, allow_short):
        raise InvalidInput("--everywhere, --whole, --max-records and --allow-short go with --mentions.")
    if file is not None:
        if _given(*target, mentions, idempotency_token):
            raise InvalidInput("--from takes no KEY, --ns, --subject, --mentions or --idempotency-token.")
        output.finish(forget_from(file, result, reference, block, stores, asking))
    if result is not None:
        raise InvalidInput("--result goes with --from.")
    if mentions:
        if _given(key, block, backend):
            raise InvalidInput("--mentions takes no KEY, --block or --backend.")
        asked = Mentions(mentions, target.ns, target.subject, everywhere, whole, max_records, allow_short)
        output.finish(asked.forget(stores, reference, idempotency_token, asking).complete)
    output.finish(target.forget(stores, reference, idempotency_token, block, asking).complete)


def unblock(
    ns: NamespaceOption = None,
    subject: SubjectOption = None,
    home: HomeOption = None,
    keys: KeysOption = None,
    as_json: JsonOption = False,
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
    """An empty text counts."""
    return any(option is not None and option is not False for option in options)
