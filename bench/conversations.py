"""How well each way of searching finds the turns of a long conversation that answer a question.

A model wrote the conversations in `dialogues/`, whose people are invented, and labelled the turns that each question
needs. They decided between two ways of discounting small talk. Tune no more on them, or they stop measuring anything.
"""

import tempfile
from pathlib import Path

import numpy as np
from relevance import TOP, difference, measures

import unghost
from unghost.store.search import local_model

WAYS = ("vectors", "keywords", "both", "both, with `neighbours`")


def dialogue(path):
    """Return the turns by their numbers, and each question with the numbers of its turns."""
    talk, asked = path.read_text(encoding="utf-8").split("# questions")
    turns = dict(line.split(" ", 1) for line in talk.splitlines() if line[:1].isdigit())
    questions = [line.split(" | ") for line in asked.strip().splitlines()]
    return turns, [(question, set(numbers.split())) for question, numbers in questions]


def recalls(turns, questions, embed):
    """Return a row for each question, in the order of WAYS. A key has no word that a question could match."""
    with tempfile.TemporaryDirectory() as folder, unghost.open(Path(folder) / "home") as memory:
        for (number, text), vector in zip(turns.items(), embed(list(turns.values())), strict=True):
            memory.write(f"t{number}", text, vector=vector)

        def recall(relevant, **search):
            return measures([hit.key[1:] for hit in memory.search(**search, limit=TOP)], relevant)[1]

        rows = []
        for question, relevant in questions:
            meaning, words = {"vector": embed([question])[0]}, {"query": question}
            searches = (meaning, words, meaning | words, meaning | words | {"neighbours": True})
            rows.append([recall(relevant, **search) for search in searches])
        return np.array(rows)


def main():
    embed, paths = local_model.load(None), sorted(Path(__file__).parent.glob("dialogues/*.txt"))
    found = {path.stem: recalls(*dialogue(path), embed) for path in paths}
    found["all"] = together = np.concatenate(list(found.values()))
    print(f"| recall@{TOP} | questions | {' | '.join(WAYS)} |\n" + "|---" * (2 + len(WAYS)) + "|")
    for name, rows in found.items():
        print(f"| {name} | {len(rows)} |", " | ".join(f"{each:.3f}" for each in rows.mean(axis=0)), "|")
    for column in (2, 3):
        print(f"\nThe lead of {WAYS[column]} over vectors: {difference(together[:, column], together[:, 0])}.")


if __name__ == "__main__":
    main()
