"""A small foreign store on real files: an append-only log that keeps what was deleted until it is compacted."""

import json


class Bare:
    """The least that a guard accepts."""

    def __init__(self):
        self.values, self.calls = {}, []

    def read(self, key):
        self.calls.append("read")
        return self.values.get(key)

    def write(self, key, value):
        self.values[key] = value

    def forget(self, key):
        self.calls.append("forget")
        self.values.pop(key, None)


class Journaled:
    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.folder, self.log, self.purges = folder, folder / "log.jsonl", 0
        self.log.touch()

    def state(self):
        changes = (json.loads(line) for line in self.log.read_text().splitlines())
        latest = {(tuple(namespace), key): value for namespace, key, value in changes}
        return {name: value for name, value in latest.items() if value is not None}

    def read(self, key, *, namespace=()):
        return self.state().get((namespace, key))

    def write(self, key, value, *, namespace=()):
        with self.log.open("a") as log:
            print(json.dumps([namespace, key, value]), file=log)

    def forget(self, key, *, namespace=()):
        self.write(key, None, namespace=namespace)

    def keys(self, namespace):
        return [name for name in self.state() if name[0][: len(namespace)] == namespace]

    def keys_of(self, subject):
        return [name for name, value in self.state().items() if isinstance(value, dict) and value["about"] == subject]

    def replicas(self):
        return []

    def files(self):
        return [self.folder]

    def purge(self):
        self.purges += 1
        self.log.write_text("".join(json.dumps([*name, value]) + "\n" for name, value in self.state().items()))
