"""Writing a batch to a server in few round trips: fetch all that it will look up, and send its changes together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

from unghost.keyring.paged.keyring import PagedKeyring
from unghost.keyring.slots import Kind
from unghost.store import groups
from unghost.store.attempts.tables import Ask, AttemptTables, Remembered, Steady, SteadyEngine
from unghost.store.crypto import block_tags
from unghost.store.drafts import Draft
from unghost.store.engines.protocol import Engine, Overtaken
from unghost.store.storage import GroupKey, Storage

if TYPE_CHECKING:
    from unghost.store.engines.postgres.lock import PostgresLock


class Overlay(Storage):
    """The same keys and caches, on tables that keep their changes back."""

    tables: AttemptTables

    def __init__(self, live: Storage, steady: Steady, ask: Ask, remembered: Remembered | None = None) -> None:
        engine = cast(Engine, SteadyEngine(steady, ask, live.engine if self.has_turn else None))
        super().__init__(engine, live.keyring, live.signer, live.policy_source, live.clock)
        self.cache, self.tables = live.cache, AttemptTables(engine, steady, ask, live.tables, remembered)

    def read_ahead(self, drafts: Sequence[Draft]) -> None:
        """Fetch all that writing these will look up, in one round trip for each level of namespaces not cached."""
        cold = {(each.namespace, each.subjects) for each in drafts}.difference(self.cache.gates)
        names = {(Kind.NAMESPACE, path) for path, _ in cold}
        names |= {(Kind.SUBJECT, (subject,)) for _, subjects in cold for subject in subjects}
        wanted = [tag for name in names for tag in block_tags(self.keyring.root_key, *name)]
        while names:
            known = {name: self._known_part(*name) for name in names}
            for (kind, labels), path in known.items():
                above = range(min(len(path) + 1, len(labels)))
                wanted += [groups.tag_below(self, path[:depth], kind, labels[depth]) for depth in above]
            self.tables.read_ahead(groups=wanted)
            depths = {name: len(path) + 1 for name, path in known.items() if len(path) < len(name[1])}
            names = {
                (kind, labels) for (kind, labels), n in depths.items() if groups.find(self, kind, labels[:n])[n - 1 :]
            }
        tags = [tag for each in drafts if (tag := groups.record_tag(self, each.namespace, each.key))]
        self.tables.read_ahead(tags)

    def _known_part(self, kind: Kind, labels: tuple[str, ...]) -> list[GroupKey]:
        paths = (self.cache.paths.get((kind, labels[:depth])) for depth in range(len(labels), 0, -1))
        return next(filter(None, paths), [])


class Batches:
    """The batches of one transaction that has the turn. Anywhere but in a cluster, each uses the storage as it is."""

    def __init__(self, storage: Storage) -> None:
        keyring, self._storage = storage.keyring, storage
        is_cluster = isinstance(keyring, PagedKeyring) and keyring.data.shared and storage.has_turn
        self._lock = cast("PostgresLock", cast(PagedKeyring, keyring).data) if is_cluster else None
        self._is_open = False
        self._slots: list[int] = []

    @contextmanager
    def beside_writers(self) -> Iterator[None]:
        """Let other writers go on until the block ends. It then raises `Overtaken` if one has used a name of these."""
        self._is_open, self._storage.may_admit_writers = self._storage.admit_writers(), False
        yield
        if self._lock and self._is_open:
            self._lock.exclude_writers()
            if self._lock.shares_a_name(self._slots):
                raise Overtaken

    @contextmanager
    def of(self, drafts: Sequence[Draft]) -> Iterator[Storage]:
        if self._lock is None or (len(drafts) < 2 and not self._is_open):
            yield self._storage
            return
        live, engine = self._storage, self._lock.engine
        overlay = Overlay(live, Steady("", live.tables.features().waiting, {}), engine.answers)
        overlay.tables.locks_rows = self._is_open
        overlay.read_ahead(drafts)
        yield overlay
        for group in overlay.tables.groups_made.values():
            live.tables.add_group(group)
        overlay.tables.changes.send(engine)
        self._slots += [*overlay.tables.groups_made, *(row.slot for row in overlay.tables.written.values() if row)]
