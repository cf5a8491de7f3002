"""Every call of the store, with clock jumps, reopenings, backups and restores.

Each rule says which records must be hidden, which may lose their keys, and what a complete receipt has promised. After
each, the store must show what the model does, and the thief must recover all that is due and nothing that is promised.
"""

import io
import itertools
import json
import shutil
from collections import Counter
from contextlib import nullcontext

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import unghost
from unghost.store import locations
from unghost.store.backups import backup
from unghost.store.backups import restore as restoring

from support import DAY, Clock, copy_of, put_back, sql
from support.journal_store import Journaled
from support.model.plain import Model, Name, Version
from support.model.thief import Thief

namespaces = st.sampled_from([("a",), ("a", "b"), ("ab",)])
keys, people, words = (st.sampled_from(each) for each in ("xy", "pq", ["alder", "birch"]))
subject_sets = st.sampled_from([(), ("p",), ("q",), ("p", "q")]).map(frozenset)
ttls, picks = st.sampled_from([None, None, 1, 3]), st.integers(0, 30)
names = st.one_of(
    st.builds(Name, st.just("key"), namespaces, keys),
    st.builds(Name, st.just("namespace"), namespaces, st.just("")),
    st.builds(Name, st.just("subject"), st.just(()), people),
)
counts = Counter()  # Of steps and of statuses, over all runs.
REFUSED = pytest.raises(unghost.WriteRefused)


def picked(items, number):
    return list(items)[number % len(items)]


def days(ttl):
    return ttl and f"{ttl}d"


class Machine(RuleBasedStateMachine):
    counts = counts

    def __init__(self, folder):
        super().__init__()
        self.folder, self.home, self.clock, self.serial = folder, folder / "home", Clock(), itertools.count()
        self.memory, self.model, self.thief = self._open(), Model(self.clock), Thief(self.home)
        self.copies, self.files, self.marks, self.tokens, self.asked = [], [], [], [], []
        self.may_go, self.promises, self.destroyed = set(), [], set()
        self.pending = self.restored = self.unnoticed = False

    def _open(self):
        return unghost.open(self.home, clock=self.clock)

    def teardown(self):
        self.memory.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    @initialize(writes=st.lists(st.tuples(namespaces, keys, words, subject_sets, ttls), min_size=6, max_size=6))
    def start(self, writes):
        """With something to forget and to go back to, since a run may leave out any of the rules."""
        for number, arguments in enumerate(writes):
            self.write(*arguments, sources=list(self.model.visible().values())[:1] if number % 3 == 2 else ())
            self.thief.look()
            if number == 3:
                self.copy_the_data()
                self.back_up()

    # Writing

    def _value(self, word):
        number = next(self.serial)
        return {"text": f"v{number} {word}", "note": number}

    def _is_blocked(self, namespace, key, subjects):
        return any(name.covers(namespace, key, subjects) for name in self.model.blocks)

    def _written(self, namespace, key, value, subjects, ttl=None, sources=(), ref=None):
        ref = ref or self.memory.get(key, namespace=namespace).ref
        record = self.model.visible().get((namespace, key))
        old = self.model.here[record] if record else Version(None, 0, frozenset(), None)
        assert (ref.id == record.id if record else ref.id not in self.model.records, ref.version) == (
            True,
            old.number + 1,
        )
        expiry = self.clock() + ttl * DAY if ttl else old.expires_at
        self.model.put(ref.id, namespace, key, Version(value, ref.version, old.subjects | subjects, expiry), sources)

    @rule(namespace=namespaces, key=keys, word=words, subjects=subject_sets, ttl=ttls)
    def write(self, namespace, key, word, subjects, ttl, sources=()):
        refs = [unghost.Ref(source.id, self.model.here[source].number) for source in sources]
        value, all_subjects = self._value(word), subjects.union(*(self.model.here[each].subjects for each in sources))
        with REFUSED if self._is_blocked(namespace, key, all_subjects) else nullcontext():
            ref = self.memory.write(
                key, value, namespace=namespace, subjects=subjects, ttl=days(ttl), derived_from=refs
            )
            self._written(namespace, key, value, all_subjects, ttl, sources, ref)

    @precondition(lambda self: self.model.visible())
    @rule(namespace=namespaces, key=keys, word=words, ttl=ttls, chosen=st.lists(picks, min_size=1, max_size=2))
    def derive(self, namespace, key, word, ttl, chosen):
        self.write(namespace, key, word, frozenset(), ttl, {picked(self.model.visible().values(), n) for n in chosen})

    @rule(items=st.lists(st.tuples(namespaces, keys, words, subject_sets), min_size=2, max_size=4))
    def write_many(self, items):
        batch = [{"namespace": n, "key": k, "value": self._value(w), "subjects": s} for n, k, w, s in items]
        with REFUSED if any(self._is_blocked(n, k, s) for n, k, _, s in items) else nullcontext():
            for item, ref in zip(batch, self.memory.write_many(batch), strict=True):
                self._written(**item, ref=ref)

    @rule(namespace=namespaces, key=keys, word=words, version=st.integers(1, 2))
    def write_if_version(self, namespace, key, word, version):
        record, value = self.model.visible().get((namespace, key)), self._value(word)
        fits = record and self.model.here[record].number == version and not self._is_blocked(namespace, key, ())
        with nullcontext() if fits else REFUSED:
            self.memory.write(key, value, namespace=namespace, if_version=version)
            self._written(namespace, key, value, frozenset())

    @rule()
    def mark(self):
        self.marks.append((self.memory.mark(), len(self.asked)))

    @precondition(lambda self: self.marks)
    @rule(namespace=namespaces, key=keys, word=words, subjects=subject_sets, which=picks)
    def write_late(self, namespace, key, word, subjects, which):
        (mark, before), value = picked(self.marks, which), self._value(word)
        try:
            self.memory.write(key, value, namespace=namespace, subjects=subjects, since=mark)
        except unghost.WriteRefused:
            assert mark != self.memory.mark() or self._is_blocked(namespace, key, subjects)
        else:
            assert not any(name.covers(namespace, key, subjects) for name in self.asked[before:])
            self._written(namespace, key, value, subjects)

    @rule(namespace=namespaces, key=keys, word=words, from_backend=st.booleans())
    def import_one(self, namespace, key, word, from_backend):
        value, forgotten = self._value(word), any(name.covers(namespace, key, ()) for name in self.asked)
        if from_backend:
            self.folder.mkdir(exist_ok=True)
            (store := Journaled(self.folder / f"store{next(self.serial)}")).write(key, value, namespace=namespace)
            result = self.memory.import_backend(store)
        else:
            line = json.dumps({"key": key, "value": value, "namespace": namespace})
            result = self.memory.import_file(io.BytesIO(line.encode()))
        if result.imported:
            assert self.restored or not forgotten
            self._written(namespace, key, value, frozenset())

    # Time

    @rule(jump=st.sampled_from([1, 2, 4, -2]))
    def move_the_clock(self, jump):
        self.clock.advance(jump * DAY)

    @rule(namespace=namespaces, key=keys, ttl=ttls)
    def renew(self, namespace, key, ttl):
        record = self.model.visible().get((namespace, key))
        assert self.memory.renew(key, days(ttl), namespace=namespace) == bool(record)
        if record:
            self.model.here[record] = self.model.here[record]._replace(expires_at=ttl and self.clock() + ttl * DAY)

    @rule()
    def sweep(self):
        due = set() if self.pending else {each for each in self.model.expired() if not self.model.is_held(each)}
        assert self.memory.sweep().expired == len(due)
        self.model.hide(due)
        self.destroyed |= due

    # Forgetting

    def _forget(self, name, **options):
        if name.kind == "key" and len(name.namespace) > 1:  # A list of one key must do just what that key does.
            return self.memory.forget_many([name.name], namespace=name.namespace, **options)
        if name.kind == "key":
            return self.memory.forget(name.name, namespace=name.namespace, **options)
        call = self.memory.forget_subject if name.kind == "subject" else self.memory.forget_namespace
        return call(name.name or name.namespace, **options)

    def _judged(self, receipt, promise):
        """`promise` is asked of each payload that the thief recovers."""
        self.counts[receipt.status] += 1
        assert receipt.complete or self.model.holds or self.restored
        if receipt.complete:
            self.promises.append(promise)

    @rule(name=names, block=st.sampled_from([False] * 5 + [True]))
    def forget(self, name, block):
        named, model = self.model.named(name), self.model
        reached = named | model.derived_from({record for record in named if not record.replaced})
        self.may_go |= model.derived_from(named)
        options = {"block": True} if block and name.kind != "key" else {}
        plan = self._forget(name, dry_run=True)
        receipt = self._forget(name, idempotency_token=f"t{len(self.asked)}", **options)
        if not (self.restored or model.holds):
            assert receipt.count == plan.count == sum(not record.hidden for record in reached)
        # A stated limit: what an earlier forget left to a hold may no longer be tied to this name.
        unseen = self.restored and model.holds
        waiting = {record for record in reached - named if record.protected or (unseen and record.was_protected)}
        ids = {record.id for record in reached - waiting}
        self._judged(receipt, lambda identity, payload: identity not in ids)
        self.tokens.append((name, {"idempotency_token": f"t{len(self.asked)}", **options}, receipt))
        self.asked.append(name)
        model.hide(reached)
        model.blocks |= {name} if options else set()

    @precondition(lambda self: self.tokens)
    @rule(which=picks)
    def forget_again(self, which):
        name, options, first = picked(self.tokens, which)
        receipt = self._forget(name, **options)
        assert unghost.verify_receipt(receipt.to_json(), self.memory.public_key()) == receipt
        assert receipt == first or not first.complete

    @precondition(lambda self: self.model.blocks)
    @rule(which=picks)
    def unblock(self, which):
        self.model.blocks.remove(name := picked(sorted(self.model.blocks), which))
        assert self.memory.unblock(**name.arguments)

    def _revise(self, name, call, changed, unwanted):
        """`changed` gives what remains of a value, or None if the record goes whole."""
        model, before = self.model, self.model.visible()
        within = model.named(name) & model.here.keys()
        matched = {record for record in within if unwanted(model.here[record].value) and not record.hidden}
        self.may_go |= (suspects := model.named(name)) - set(before.values())
        self.may_go |= model.derived_from(suspects - (set(before.values()) - matched))
        receipt, cascade = call(), model.derived_from(matched)
        for address, record in before.items():
            old, found = model.here[record], self.memory.get(record.key, namespace=record.namespace)
            value = changed(old.value) if record in matched else old.value
            if found and found.ref.id != record.id:
                assert (record in within, record in cascade) == (True, False), address
                model.succeed(record, found.ref.id, old._replace(value=value, number=old.number + (record in matched)))
            elif record in matched:
                assert value is None or record in cascade or record in self.may_go, address
        model.hide(matched | cascade)
        ids, unnoticed = {record.id for record in cascade if not record.protected}, self.unnoticed

        def promise(identity, payload):
            inside = name.covers(tuple(payload["namespace"]), payload["key"], payload["subjects"])
            return identity not in ids and (unnoticed or not (inside and unwanted(json.loads(payload["value"]))))

        self._judged(receipt, promise)

    @rule(namespace=namespaces, key=keys)
    def redact(self, namespace, key):
        self._revise(
            Name("key", namespace, key),
            lambda: self.memory.redact(key, ["note"], namespace=namespace),
            lambda value: {"text": value["text"]},
            lambda value: "note" in value,
        )

    @rule(name=names.filter(lambda name: name.kind != "key"), word=words, redact=st.booleans())
    def forget_mentions(self, name, word, redact):
        self._revise(
            name,
            lambda: self.memory.forget_mentions(word, **name.arguments, redact=redact),
            lambda value: value | {"text": value["text"].replace(word, "[redacted]")} if redact else None,
            lambda value: word in value["text"],
        )

    @rule(name=names.filter(lambda name: name.kind != "key"), word=words)
    def forget_about(self, name, word):
        within = self.model.named(name).intersection(self.model.visible().values())
        values = [self.model.here[record].value for record in within]
        shown = []

        def judge(description, batch):
            shown.extend(batch)
            return [each for each in batch if word in each.text]

        self._revise(
            name,
            lambda: self.memory.forget_about(f"the {word}", judge=judge, **name.arguments),
            lambda value: None,
            lambda value: value in values and word in value["text"],
        )
        assert {(each.namespace, each.key) for each in shown} == {(each.namespace, each.key) for each in within}

    # Holds

    @precondition(lambda self: len(self.model.holds) < 2)
    @rule(name=names)
    def hold(self, name):
        self.model.holds[self.memory.hold(**name.arguments)] = name

    @precondition(lambda self: self.model.holds)
    @rule(which=picks)
    def release(self, which):
        del self.model.holds[hold := picked(self.model.holds, which)]
        self.memory.release(hold)
        self.may_go |= {record for record in self.model.expired() if not self.model.is_held(record)}
        self.model.review_holds()

    # Reopening and restoring

    @rule()
    def reopen(self):
        self.memory.close()
        self.memory = self._open()

    @rule()
    def copy_the_data(self):
        self.copies.append((copy_of(self.home / "data"), dict(self.model.here), self.memory.mark()))

    @precondition(lambda self: self.copies)
    @rule(which=picks, reopen=st.booleans())
    def put_a_copy_back(self, which, reopen):
        folder, here, mark = picked(self.copies, which)
        noticed, self.model.here, self.restored = mark != self.memory.mark(), dict(here), True
        put_back(folder, self.home / "data")
        self.tokens.clear()
        self.model.review_holds()  # A stated limit: a hold goes by what this copy has.
        if reopen:
            self.reopen()
        self.memory.mark()
        self.pending = sql(self.home, "SELECT restore_pending FROM state") != [(0,)]
        self.unnoticed |= not noticed  # A stated limit: the newer copy is then not searched.
        assert self.pending or not noticed

    @rule()
    def back_up(self):
        self.folder.mkdir(exist_ok=True)
        file = self.folder / f"{next(self.serial)}.db"
        self.memory._home.read(lambda sides: backup.write(sides, file))
        self.files.append((file, dict(self.model.here)))

    @precondition(lambda self: self.files)
    @rule(which=picks)
    def restore(self, which):
        (file, saved), model, before = picked(self.files, which), self.model, dict(self.model.here)
        held = {record for record in before if model.is_held(record) and not record.hidden}
        with restoring.checked(locations.locate(self.home, None), file, self.clock) as source:
            self.pending, self.restored = restoring.restore(source, may_undo=True).pending, True
        self.thief.look()
        for row, current in self.thief.current.items():
            if (record := model.records.get(row.id.hex())) and (payload := self.thief.recovered.get(row)):
                subjects, value = frozenset(payload["subjects"]), json.loads(payload["value"])
                model.here[record] = now = Version(value, row.version, subjects, row.expires_at, current)
                wanted = before[record] if record in held else saved.get(record) or before[record]
                assert record.hidden or not current or now[:2] == wanted[:2]
        present = {row.id.hex() for row in self.thief.current}
        model.here = {record: version for record, version in model.here.items() if record.id in present}
        taken = {(record.namespace, record.key) for record, version in model.here.items() if version.current}
        due = (record for record, version in saved.items() if version.current and not (record.hidden or record in held))
        assert {(record.namespace, record.key) for record in due} <= taken
        assert held <= model.here.keys()

    @precondition(lambda self: self.restored)
    @rule(discard=st.booleans())
    def finish_restore(self, discard):
        discard = discard and not self.model.holds
        self.memory.finish_restore(discard_newer=discard)
        self.pending = False
        if discard:
            self.model.hide(self.model.records.values() - self.model.here.keys())

    # Looking

    @rule(namespace=namespaces, word=words)
    def search(self, namespace, word):
        found = {record.ref.id for record in self.memory.search(word, namespace=namespace, limit=None)}
        below = (r for r in self.model.visible().values() if Name("namespace", namespace).covers(r.namespace, "", ()))
        assert found == {record.id for record in below if word in self.model.here[record].value["text"]}
        wanted = {"text": {"$contains": word}}
        plan = self.memory.forget_matching(namespace=namespace, filter=wanted, dry_run=True)
        assert found <= {step.ref.id for step in plan.steps}

    @rule(namespace=namespaces, key=keys)
    def read(self, namespace, key):
        record = self.model.visible().get((namespace, key))
        assert self.memory.read(key, namespace=namespace) == (record and self.model.here[record].value)
        below = [each for (labels, _), each in self.model.visible().items() if labels[: len(namespace)] == namespace]
        assert self.memory.count(namespace) == len(below)
        assert self.memory.namespaces(namespace) == sorted({each.namespace for each in below})
        named = Counter(name for each in below for name in self.model.here[each].subjects)
        assert self.memory.subjects(namespace) == sorted(named)
        assert {name: self.memory.count(namespace, subject=name) for name in named} == named

    @rule()
    def audit(self):
        assert {each.check for each in self.memory.doctor() if not each.ok} <= {"cases", *["restore"] * self.pending}
        assert {hold.id for hold in self.memory.holds()} == self.model.holds.keys()
        assert {case.receipt.id for case in self.memory.cases()} <= {each.id for each in self.memory.receipts()}
        assert self.model.holds or self.restored or not self.memory.cases()
        exported = [line["value"] for line in self.memory.export() if "held" not in line]
        assert exported == [self.model.here[record].value for _, record in sorted(self.model.visible().items())]

    @invariant()
    def all_is_as_promised(self):
        self.counts["steps"] += 1
        model, thief = self.model, self.thief
        shown = {(r.namespace, r.key): (r.ref, r.value, set(r.subjects), r.expires_at) for r in self.memory.records()}
        thief.look()
        model.hide(record for record in self.may_go if record.id not in thief.live_ids)
        expected = {address: (record.id, model.here[record]) for address, record in model.visible().items()}
        assert shown == {
            a: (unghost.Ref(i, v.number), v.value, v.subjects, v.expires_at) for a, (i, v) in expected.items()
        }
        for row in thief.rows:
            if (record := model.records.get(row.id.hex())) and not record.hidden:
                assert row in thief.recovered, "A bystander lost a version."
        for record in model.records.values():
            if record.protected:
                assert record.id in thief.recovered_ids, "A hold kept nothing."
            elif record.hidden and (record in self.destroyed or not (model.holds or self.pending)):
                assert record.id not in thief.recovered_ids, "A key that is due was not destroyed."
        for promise in self.promises:
            assert all(promise(row.id.hex(), payload) for row, payload in thief.recovered.items()), "A false receipt."
        self.may_go, self.promises = set(), []
