"""Storing a step in one transaction. Each function may be run again, so none changes its run before the step is stored.

Every record of a thread names all of the thread's subjects, so a forget takes the thread whole or not at all.
"""

import os
from collections.abc import Collection

from unghost.errors import InvalidInput, WriteRefused
from unghost.extension import Draft, warn_if_incomplete
from unghost.integrations.langgraph import thread_format, threads
from unghost.integrations.langgraph.config import Address
from unghost.integrations.langgraph.messages import Extraction, Known
from unghost.integrations.langgraph.runs import Run
from unghost.integrations.langgraph.thread_format import (
    ASIDE,
    FORMAT,
    HEADER,
    TALLY,
    Header,
    Packer,
    Pending,
    Saved,
    Step,
    Tally,
)
from unghost.integrations.langgraph.threads import Thread
from unghost.rules import names

_GONE = (
    "The step was not saved: the checkpoint that it follows was forgotten or deleted, or never stored. "
    "Start a new run, without a checkpoint_id."
)
_OVERTAKEN = "The item was not saved: this run's thread was forgotten, or the data restored, after the run began."
_NOBODYS = (
    "The subjects function found nobody in the config of a new thread, so no forget would reach it. "
    "Pass the field that it reads, or have it return [] for a thread that is nobody's."
)


def put_checkpoint(
    thread: Thread, run: Run, step: Step, channels: Collection[str], subjects: tuple[str, ...] | None, *, fork: bool
) -> set[str]:
    """Store a checkpoint with these channels, or return those that the step lacks and cannot inherit."""
    saved = step.saved
    parent, at = (Address(thread.id, saved.ns, each) for each in (saved.parent, saved.id))
    thread.read_around(at.ns, saved.parent, saved.id, besides=map(thread_format.message_key, run.known.parts))
    if run.has_ended(life := thread.life()):
        return set()
    earlier = thread.checkpoint(at.ns, saved.parent) if life else None
    _require_parent(thread, run, parent, fork=fork and earlier is None)
    same = {name for name, version in saved.versions.items() if earlier and earlier.versions.get(name) == version}
    if lacking := set(channels) - same - step.values.keys():
        return lacking
    inherited = {name: value for name, value in (earlier.values if earlier else {}).items() if name in same}
    packer, early = _packer(thread, run, parent), run.waiting.get(at, [])
    drafts = [packer.checkpoint(step, inherited).changed(since=run.mark), *_numbered(thread, packer, at, early)]
    newest = thread.latest(at.ns) if life else None
    if newest is None or newest < saved.id:
        drafts.append(thread_format.draft(thread_format.latest_key(at.ns), saved.id, thread.namespace))
    if aside := _set_aside(thread, saved, newest):
        drafts.append(thread_format.draft(ASIDE, aside, thread.namespace))
    joining = tuple(subject for pending in early for subject in pending.subjects)
    _commit(thread, run, drafts, (joining or None) if subjects is None else subjects + joining, packer)
    return set()


def _set_aside(thread: Thread, saved: Saved, newest: str | None) -> str | None:
    """Return the id that this checkpoint leaves off the thread's main line, if that is the newest such."""
    aside = saved.id
    if not saved.ns and (newest is None or newest < saved.id):
        aside = "" if saved.parent == newest else newest or ""
    return aside if aside and aside > (thread.aside() or "") else None


def put_writes(thread: Thread, run: Run, at: Address, pending: Pending) -> Pending | None:
    """Store a task's writes, or return them if they must wait for their checkpoint."""
    assert at.checkpoint_id
    thread.read_around(at.ns, at.checkpoint_id, besides=map(thread_format.message_key, run.known.parts))
    if run.has_ended(life := thread.life()):
        return None
    _require_life(run, life)
    if life and thread.has(thread_format.checkpoint_key(at.ns, at.checkpoint_id)):
        packer = _packer(thread, run, at)
        _commit(
            thread, run, _numbered(thread, packer, at, [pending._replace(since=run.mark)]), pending.subjects, packer
        )
        return None
    return pending._replace(since=thread.memory.mark() if run.mark is None else run.mark)


def require_current(thread: Thread, run: Run, subjects: tuple[str, ...]) -> None:
    """Raise `WriteRefused` if the run's next checkpoint would be refused. Nothing is written."""
    if run.flight is None or run.flight.ended:
        return
    header, had = thread.header() or (None, ())
    if run.life not in (None, header and header.life):
        raise WriteRefused(_OVERTAKEN)
    probe = thread_format.draft(TALLY, Tally(0, ""), thread.namespace).changed(subjects=had + subjects, since=run.mark)
    try:
        thread.home.admit(probe)
    except WriteRefused:
        raise WriteRefused(_OVERTAKEN) from None
    thread.home.cleaned(run.flight, [probe])


def copy(source: Thread, target: Thread) -> None:
    found = source.header()
    if found is None:
        return
    if target.header():
        raise InvalidInput("The target thread already has checkpoints. Delete it first, or copy to a new one.")
    records = [record for record in source.records() if record.key not in (HEADER, TALLY)]
    drafts = [thread_format.draft(each.key, each.value, target.namespace) for each in records]
    packer = Packer(target.namespace, Extraction(Known(), source.tally().count, source.message))
    _commit(target, Run(), drafts, found[1], packer, lined=found[0].lined)


def _require_parent(thread: Thread, run: Run, parent: Address, *, fork: bool) -> None:
    """`update_state` forks by repeating a kept checkpoint, so what was kept of their parent is enough for that."""
    if parent.checkpoint_id is None:
        return
    keys = [thread_format.checkpoint_key, *([thread_format.past_key] if fork and run.mark is None else [])]
    if not (thread.has(HEADER) and any(thread.has(key(parent.ns, parent.checkpoint_id)) for key in keys)):
        raise WriteRefused(_GONE)


def _packer(thread: Thread, run: Run, read: Address) -> Packer:
    """Outside a run, the messages that a caller has are taken to be those of the checkpoint that it builds on."""
    exists, known = thread.has(HEADER), run.known if run.flight else Known()
    if exists and read.checkpoint_id and not run.flight:
        threads.fetch(thread, read)
        for loaded in thread.loaded:
            known.learn(*loaded)
    return Packer(thread.namespace, Extraction(known, thread.tally().count if exists else 0, thread.message))


def _numbered(thread: Thread, packer: Packer, at: Address, batches: list[Pending]) -> list[Draft]:
    assert at.checkpoint_id
    first = thread.batch_count(at.ns, at.checkpoint_id) if batches and thread.has(HEADER) else 0
    keys = (thread_format.batch_key(at.ns, at.checkpoint_id, first + number) for number in range(len(batches)))
    return list(map(packer.batch, keys, batches))


def _require_life(run: Run, life: str | None) -> None:
    if run.life not in (None, life):
        raise WriteRefused(_GONE)


def _commit(
    thread: Thread,
    run: Run,
    drafts: list[Draft],
    subjects: tuple[str, ...] | None,
    packer: Packer,
    *,
    lined: bool = True,
) -> None:
    header, had = thread.header() or (None, ())
    _require_life(run, header.life if header else None)
    if header is None and subjects is None:
        raise InvalidInput(_NOBODYS)
    everyone, life = names.subjects(had + (subjects or ())), header.life if header else os.urandom(16).hex()
    old = thread.tally() if header else Tally(0, "")
    new = (
        old if old.stamp and old.count == packer.messages.count else Tally(packer.messages.count, os.urandom(16).hex())
    )
    own: dict[str, object] = (
        {} if header and header.format == FORMAT else {HEADER: Header(FORMAT, thread.id, life, lined and not header)}
    )
    own |= {} if new is old else {TALLY: new}
    drafts = [*(thread_format.draft(*each, thread.namespace) for each in own.items()), *drafts, *packer.others()]
    drafts = thread.home.cleaned(run.flight, [draft.changed(subjects=everyone) for draft in drafts])
    if header is None:
        _forget_remains(thread)
    elif len(everyone) > len(had):
        # An update keeps a record's key, so the newcomer's forget also reaches it in earlier backups.
        earlier = (thread_format.draft(record.key, record.value, thread.namespace) for record in thread.records())
        drafts = [*(draft.changed(subjects=everyone) for draft in earlier), *drafts]
    try:
        thread.home.put(drafts)
    except WriteRefused as error:
        raise WriteRefused(f"The step was not saved, because of a forget or a restore. {error}") from None
    thread.cache.restamp(old.stamp, new.stamp)
    run.saw(life, packer.messages.known)


def _forget_remains(thread: Thread) -> None:
    """Data restored from before somebody joined writes on without their name, and their forget leaves that."""
    if remains := thread.records():
        warn_if_incomplete(thread.home.revise(forget=[(record.namespace, record.key) for record in remains]))
