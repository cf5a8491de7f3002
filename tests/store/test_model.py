"""Random calls, backups and restores, beside a plain dict."""

import random

import pytest

import unghost

from support import contents, copy_of, problems, put_back
from support.reader import recoverable


class Model:
    """A record is (its values on every branch, its value here). `everywhere` also has those of other branches."""

    def __init__(self):
        self.live, self.everywhere, self.forgotten = {}, [], set()

    def write(self, name, value):
        if name not in self.live:
            self.everywhere.append((name, values := []))
            self.live[name] = (values, None)
        values, _ = self.live[name]
        values.append(value)
        self.live[name] = (values, value)

    def forget(self, matches):
        for name, values in self.everywhere:
            if matches(name):
                self.forgotten.update(values)
        self.prune()

    def prune(self):
        self.live = {name: record for name, record in self.live.items() if record[1] not in self.forgotten}


@pytest.mark.parametrize("seed", range(6))
def test_no_copy_yields_what_was_forgotten_and_nothing_else_is_lost(home, seed):
    chance, model, backups = random.Random(seed), Model(), []
    memory = unghost.open(home)
    for step in range(120):
        namespace, key, subject = chance.choice(["a", "a/b", "c"]), chance.choice("xyz"), chance.choice("pq")
        name = f"{namespace}/{key}"
        match chance.choices(["write", "key", "namespace", "backup", "restore"], [10, 2, 1, 2, 2])[0]:
            case "write":
                memory.write(key, step, namespace=namespace, subjects=[subject])
                model.write(name, step)
            case "key":
                memory.forget(key, namespace=namespace)
                model.forget(name.__eq__)
            case "namespace":
                memory.forget_namespace(namespace)
                model.forget(lambda other, namespace=namespace: other.startswith(f"{namespace}/"))
            case "backup":
                backups.append((copy_of(home / "data"), dict(model.live)))
            case "restore" if backups:
                data, live = chance.choice(backups)
                memory.close()
                put_back(data, home / "data")
                memory, model.live = unghost.open(home), dict(live)
                model.prune()
        assert contents(memory) == {name: record[1] for name, record in model.live.items()}
    memory.finish_restore()
    assert problems(memory) == []
    memory.close()
    for data, live in backups:
        expected = {record[1] for record in live.values()} - model.forgotten
        assert set(recoverable(data, home / "keys", try_every_key=False)) == expected
