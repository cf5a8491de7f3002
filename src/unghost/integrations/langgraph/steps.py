"""Storing a step in one transaction, with the home held.

Every record of a thread names all of the thread's subjects, so a forget takes the thread whole or not at all.
"""

import os

from unghost.errors import InvalidInput, WriteRefused
from unghost.extension import Draft, warn_if_incomplete
from unghost.integrations.langgraph import thread_format
from unghost.integrations.langgraph.config import Address
from unghost.integrations.langgraph.runs import Pending, Run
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


def put_checkpoint(thread: Thread, run: Run, at: Address, step: list[Draft], subjects: tuple[str, ...] | None) -> None:
    """`step` is the checkpoint, then its blobs."""
    assert at.checkpoint_id
    early = run.waiting.pop(at, [])
    drafts = [step[0].changed(since=run.mark), *step[1:], *_numbered(thread, at, early)]
    newest = thread.latest(at.ns) if thread.has(thread_format.HEADER) else None
    if newest is None or newest < at.checkpoint_id:
        drafts.append(thread_format.draft(thread_format.latest_key(at.ns), at.checkpoint_id, thread.namespace))
    joining = tuple(subject for pending in early for subject in pending.subjects)
    _commit(thread, run, drafts, (joining or None) if subjects is None else subjects + joining)


def require_parent(thread: Thread, run: Run, parent: Address, *, fork: bool) -> None:
    """`update_state` forks by repeating a kept checkpoint, so what was kept of their parent is enough for that."""
    if parent.checkpoint_id is None:
        return
    keys = (
        [thread_format.checkpoint_key, thread_format.past_key]
        if fork and run.mark is None
        else [thread_format.checkpoint_key]
    )
    if not (thread.has(thread_format.HEADER) and any(thread.has(key(parent.ns, parent.checkpoint_id)) for key in keys)):
        run.waiting.pop(parent, None)
        raise WriteRefused(_GONE)


def put_writes(thread: Thread, run: Run, at: Address, pending: Pending) -> None:
    assert at.checkpoint_id
    life = thread.life()
    _require_life(run, life)
    if life and thread.has(thread_format.checkpoint_key(at.ns, at.checkpoint_id)):
        marked = pending._replace(batch=pending.batch.changed(since=run.mark))
        _commit(thread, run, _numbered(thread, at, [marked]), pending.subjects)
    else:
        mark = thread.memory.mark() if run.mark is None else run.mark
        run.wait(at, pending._replace(batch=pending.batch.changed(since=mark)))


def require_current(thread: Thread, run: Run, subjects: tuple[str, ...]) -> None:
    """What the run's next checkpoint will have to pass, without writing anything."""
    if run.mark is None:
        return
    if run.life not in (None, thread.life()):
        raise WriteRefused(_OVERTAKEN)
    probe = thread_format.draft(thread_format.HEADER, {}, thread.namespace).changed(subjects=subjects, since=run.mark)
    try:
        thread.home.admit(probe)
    except WriteRefused:
        raise WriteRefused(_OVERTAKEN) from None


def copy(source: Thread, target: Thread) -> None:
    found = source.header()
    if found is None:
        return
    if target.header():
        raise InvalidInput("The target thread already has checkpoints. Delete it first, or copy to a new one.")
    records = [record for record in source.records() if record.key != thread_format.HEADER]
    _commit(target, Run(), [thread_format.draft(each.key, each.value, target.namespace) for each in records], found[1])


def _numbered(thread: Thread, at: Address, batches: list[Pending]) -> list[Draft]:
    assert at.checkpoint_id
    first = thread.batch_count(at.ns, at.checkpoint_id) if batches and thread.has(thread_format.HEADER) else 0
    return [
        draft
        for number, (batch, blobs, _) in enumerate(batches, first)
        for draft in (batch.changed(key=thread_format.batch_key(at.ns, at.checkpoint_id, number)), *blobs)
    ]


def _require_life(run: Run, life: str | None) -> None:
    if run.life not in (None, life):
        run.waiting.clear()
        raise WriteRefused(_GONE)


def _commit(thread: Thread, run: Run, drafts: list[Draft], subjects: tuple[str, ...] | None) -> None:
    header, had = thread.header() or (None, ())
    _require_life(run, header.life if header else None)
    everyone = names.subjects(had + (subjects or ()))
    if header is None:
        if subjects is None:
            raise InvalidInput(_NOBODYS)
        _forget_remains(thread)
        header = thread_format.Header(thread_format.FORMAT, thread.id, os.urandom(16).hex())
        drafts = [thread_format.draft(thread_format.HEADER, header, thread.namespace), *drafts]
    elif len(everyone) > len(had):
        # An update keeps a record's key, so the newcomer's forget also reaches it in earlier backups.
        drafts = [
            thread_format.draft(record.key, record.value, thread.namespace) for record in thread.records()
        ] + drafts
    try:
        thread.home.put([draft.changed(subjects=everyone) for draft in drafts])
    except WriteRefused as error:
        raise WriteRefused(f"The step was not saved, because of a forget or a restore. {error}") from None
    run.saw(header.life)


def _forget_remains(thread: Thread) -> None:
    """Data restored from before somebody joined writes on without their name, and their forget leaves that."""
    if remains := thread.records():
        warn_if_incomplete(thread.home.revise(forget=[(record.namespace, record.key) for record in remains]))
