"""Forgetting part of a thread, with the home locked: work out what the kept checkpoints need, and forget the rest.

A DeltaChannel is rebuilt from its checkpoint's ancestors. Keeping those would keep every other channel's
old values too, so just that channel's history is copied into a `Past`, which stands in for the deleted parent.
"""

from collections.abc import Collection, Iterator

import msgspec
from msgspec.structs import replace

from unghost import Record
from unghost.extension import Draft, warn_if_incomplete
from unghost.integrations.langgraph import messages, thread_format
from unghost.integrations.langgraph.thread_format import Batch, Past, Saved, Value
from unghost.integrations.langgraph.threads import Thread, checkpoints

_Name = tuple[str, str]  # A checkpoint's ns and id.


def delete(thread: Thread) -> None:
    warn_if_incomplete(thread.memory.forget_namespace(thread.namespace))


def keep_latest(thread: Thread) -> None:
    records = thread.records()
    newest = {saved.ns: saved for _, saved in reversed(checkpoints(records))}
    _trim(thread, records, list(newest.values()), ())


def delete_runs(thread: Thread, run_ids: Collection[str]) -> None:
    records = thread.records()
    _trim(thread, records, [saved for _, saved in checkpoints(records) if saved.run_id not in run_ids], run_ids)


def threads_of_runs(records: list[Record], run_ids: Collection[str]) -> list[str]:
    touched = {
        record.namespace
        for record in records
        if isinstance(record.value, dict) and str(record.value.get("run_id") or "") in run_ids
    }
    headers = [each for each in records if each.key == thread_format.HEADER and each.namespace in touched]
    return [thread_format.parse_header(record.value).thread_id for record in headers]


def _trim(thread: Thread, records: list[Record], kept: list[Saved], run_ids: Collection[str]) -> None:
    if not kept:
        if records:
            delete(thread)
        return
    by_key = {record.key: record for record in records}
    deltas = _delta_channels(records)
    pasts = _pasts(thread, kept, deltas)
    batches, thinned = _batches(thread, kept, run_ids, deltas)
    latest = {thread_format.latest_key(saved.ns): saved.id for saved in sorted(kept, key=lambda saved: saved.id)}
    values = [value for value in _values(kept, batches, pasts) if value is not None]
    needed = {
        thread_format.HEADER,
        thread_format.TALLY,
        thread_format.ASIDE,
        *pasts,
        *batches,
        *latest,
        *thread_format.blob_keys(values),
    }
    numbers, _ = messages.references(filter(None, map(thread.serialized, values)))
    needed.update(map(thread_format.message_key, numbers))
    needed |= {thread_format.checkpoint_key(saved.ns, saved.id) for saved in kept}
    contents: dict[str, object] = {**latest, **pasts, **{key: batches[key] for key in thinned}}
    drafts = {key: thread_format.draft(key, content, thread.namespace) for key, content in contents.items()}
    rewrite = [(by_key[key], each) for key, each in drafts.items() if key in by_key and _differs(by_key[key], each)]
    unneeded = [(thread.namespace, key) for key in by_key if key not in needed]
    if not (unneeded or rewrite):
        return
    # First, since a past beside its checkpoint is harmless if the process dies here.
    subjects = by_key[thread_format.HEADER].subjects
    thread.home.put([each.changed(subjects=subjects) for key, each in drafts.items() if key not in by_key])
    warn_if_incomplete(thread.home.revise(forget=unneeded, rewrite=rewrite))


def _differs(record: Record, draft: Draft) -> bool:
    return bool(record.value != msgspec.json.decode(draft.value))


def _delta_channels(records: list[Record]) -> dict[str, set[str]]:
    """Find the DeltaChannels of each ns.

    Any checkpoint's word counts, since a channel that is no longer one may still be rebuilt as one.
    """
    saved = [each for _, each in checkpoints(records)]
    pasts = {each.key: each.value for each in records if thread_format.kind(each.key) == "past"}
    found: dict[str, set[str]] = {}
    for each in saved:
        found.setdefault(each.ns, set()).update(
            each.deltas, pasts.get(thread_format.past_key(each.ns, each.parent or ""), ())
        )
    return found


def _pasts(thread: Thread, kept: list[Saved], deltas: dict[str, set[str]]) -> dict[str, Past]:
    names = {(saved.ns, saved.id) for saved in kept}
    wanted: dict[_Name, set[str]] = {}
    for saved in kept:
        if saved.parent and (saved.ns, saved.parent) not in names:
            rebuilt = (deltas[saved.ns] & saved.versions.keys()) - saved.values.keys()
            wanted.setdefault((saved.ns, saved.parent), set()).update(rebuilt)
    return {thread_format.past_key(*name): thread.history(*name, sorted(channels)) for name, channels in wanted.items()}


def _batches(
    thread: Thread, kept: list[Saved], run_ids: Collection[str], deltas: dict[str, set[str]]
) -> tuple[dict[str, Batch], list[str]]:
    """Return what stays of the kept checkpoints' writes, and which batches that changes.

    A run also writes on the checkpoint that it starts from: a resume value, say. Such a batch is emptied
    and not removed, so that the numbers have no gap.
    """
    parents = {(saved.ns, saved.parent) for saved in kept}
    found, thinned = {}, []
    for saved in kept:
        replayed = deltas[saved.ns] if (saved.ns, saved.id) in parents else set()
        for number, batch in enumerate(thread.batches(saved)):
            key = thread_format.batch_key(saved.ns, saved.id, number)
            found[key] = batch
            if batch.run_id in run_ids:
                found[key] = replace(batch, run_id=None, writes=[each for each in batch.writes if each[1] in replayed])
                thinned.append(key)
    return found, thinned


def _values(kept: list[Saved], batches: dict[str, Batch], pasts: dict[str, Past]) -> Iterator[Value | None]:
    for saved in kept:
        yield from saved.values.values()
    for batch in batches.values():
        yield from (value for _, _, value in batch.writes)
    for past in pasts.values():
        for history in past.values():
            yield from [history.seed, *(value for _, _, value in history.writes)]
