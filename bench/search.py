"""unghost's search in a new process, and after another process's changes. `headline` calls the comparison with Chroma.

There the stores take turns in short rounds, so that a slow moment of the machine hits both.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ.update(ANONYMIZED_TELEMETRY="False", ORT_DISABLE_TELEMETRY="1")

import numpy as np
from measuring import timed

import unghost

DIMENSIONS, TOP = 384, 10
QUERIES, ROUND, STARTS, CHANGES = 1000, 50, 5, 100
USERS, VOCABULARY = 100, 20_000

FIRST_SEARCH = """
import json, sys, time, unghost
began = time.perf_counter()
with unghost.open(sys.argv[1], embed=sys.argv[2] or None) as memory:
    opened = time.perf_counter()
    assert len(memory.search(**json.loads(sys.argv[3]))) == 10
    print(opened - began, time.perf_counter() - opened)
"""

OTHER_PROCESS = """
import json, sys, unghost
with unghost.open(sys.argv[1]) as memory:
    for call, arguments in map(json.loads, sys.stdin):
        getattr(memory, call)(**arguments)
        print(flush=True)
"""


class Samples:
    def __init__(self):
        self.random = np.random.default_rng(0)
        self.axes = self.random.standard_normal((32, DIMENSIONS))
        self.words = ["".join(letters) for letters in self.random.choice(list("abdeiklmnoprstu"), (VOCABULARY, 7))]

    def vectors(self, count):
        """Near a few axes, as embeddings are. On pure noise an approximate index would look unfairly bad."""
        near = self.random.standard_normal((count, len(self.axes))) @ self.axes
        vectors = near + 2 * self.random.standard_normal(near.shape)
        return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)

    def text(self, length):
        """Word frequencies follow Zipf's law."""
        return " ".join(self.words[int(rank) - 1] for rank in VOCABULARY ** self.random.random(length))


def fill(memory, samples, count):
    keys, vectors = [f"key-{number}" for number in range(count)], samples.vectors(count)
    texts, users = [samples.text(25) for _ in keys], [f"user-{number % USERS}" for number in range(count)]
    memory.write_many(
        {"key": key, "value": text, "vector": vector, "namespace": ("users", user), "subjects": [user]}
        for key, text, vector, user in zip(keys, texts, vectors, users, strict=True)
    )
    return keys, vectors, users, texts


def micros(seconds):
    return f"{statistics.median(seconds) * 1e6:,.0f} µs"


def beside_chroma(folder, count):
    """The median microseconds and the recall of unghost, and of Chroma."""
    import chromadb

    samples = Samples()
    with unghost.open(folder / "home") as memory, chromadb.PersistentClient(folder / "chroma") as client:
        collection = client.create_collection("bench", metadata={"hnsw:space": "cosine"}, embedding_function=None)
        keys, vectors, users, texts = fill(memory, samples, count)
        for part in (slice(start, start + 1000) for start in range(0, count, 1000)):
            collection.add(keys[part], vectors[part], [{"user": user} for user in users[part]], texts[part])
        return compare(memory, collection, np.array(keys), vectors, samples.vectors(QUERIES))


def compare(memory, collection, keys, vectors, queries):
    calls = [
        lambda query: [hit.key for hit in memory.search(vector=query, limit=TOP)],
        lambda query: collection.query(query, n_results=TOP)["ids"][0],
    ]
    runs = [[] for _ in calls]
    for start in range(0, len(queries), ROUND):
        for call, run in zip(calls, runs, strict=True):
            run += [timed(call, query) for query in queries[start : start + ROUND]]
    exact = [set(keys[np.argsort(vectors @ query)[-TOP:]]) for query in queries]
    times = [statistics.median(taken for taken, _ in run) * 1e6 for run in runs]
    found = [np.mean([len(best & set(hits)) for best, (_, hits) in zip(exact, run, strict=True)]) for run in runs]
    return [(taken, hits / TOP) for taken, hits in zip(times, found, strict=True)]


def search_for(kind, samples):
    by_words, by_vector = {"query": samples.text(5)}, {"vector": samples.vectors(1)[0].tolist()}
    return {"keywords": by_words, "vectors": by_vector, "both": by_words | by_vector}[kind]


def first_search(home, search, embed=""):
    command = [sys.executable, "-c", FIRST_SEARCH, home, embed, json.dumps(search)]
    runs = [subprocess.check_output(command, text=True).split() for _ in range(STARTS)]
    return [f"{seconds * 1000:,.0f} ms" for seconds in np.median(np.array(runs, float), axis=0)]


def after_changes(memory, other, kind, samples):
    """Each search must show the change before it."""

    def elsewhere(call, **arguments):
        print(json.dumps([call, arguments | {"key": "new", "namespace": "users/user-0"}]), file=other.stdin, flush=True)
        assert other.stdout.readline()

    def search(arguments, expected):
        taken, hits = timed(memory.search, **arguments)
        assert ("new" in [hit.key for hit in hits]) == expected
        return taken

    rounds = []
    for _ in range(CHANGES):
        arguments = search_for(kind, samples)
        unchanged = search(arguments, False)
        own = search_for("both", samples) | arguments
        elsewhere("write", value=own["query"], vector=own["vector"])
        written = search(arguments, True)
        elsewhere("forget")
        rounds.append((unchanged, written, search(arguments, False)))
    return map(micros, zip(*rounds, strict=True))


def follow(memory, home, samples):
    print("\n| median | open | first search | later search | after a write | after a forget |")
    print("|---" * 6 + "|")
    command = [sys.executable, "-c", OTHER_PROCESS, home]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:
        for kind in ("keywords", "vectors", "both"):
            cells = [kind, *first_search(home, search_for(kind, samples)), *after_changes(memory, other, kind, samples)]
            print("|", " | ".join(cells), "|")


def with_the_model(home, samples):
    try:
        unghost.open(home, embed="local").close()
    except unghost.Error as error:
        print(f"\nThe local model was left out. {error}")
        return
    opening, first = first_search(home, search_for("keywords", samples), "local")
    print(f'| both, `embed="local"` | {opening} | {first} | | | |')


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=10_000)
    parser.add_argument("--dir", default=".", help="where to work")
    options = parser.parse_args()
    print(
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}, "
        f"NumPy {np.__version__}\n"
    )
    samples = Samples()
    with tempfile.TemporaryDirectory(dir=options.dir, prefix="bench-") as folder:
        home = Path(folder) / "home"
        with unghost.open(home) as memory:
            fill(memory, samples, options.records)
            follow(memory, home, samples)
        with_the_model(home, samples)


if __name__ == "__main__":
    main()
