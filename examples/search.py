"""Search by words, then by meaning too, and see a forget reach the index.

The second half needs the extra `local`, and downloads a model of 23 MB the first time.
"""

import tempfile
from pathlib import Path

import unghost

NOTES = {
    "allergy": {"text": "Is allergic to peanuts and shellfish", "kind": "health"},
    "commute": {"text": "Cycles to the office when it is dry", "kind": "habit"},
    "coffee": {"text": "Meets the team at the café on Fridays", "kind": "habit"},
}


def show(memory, query, **options):
    keys = [hit.key for hit in memory.search(query, namespace="users/alice", limit=1, **options)]
    print(f"  {query!r}: {keys}")
    return keys


def by_words(home):
    print("Keywords need no model:")
    with unghost.open(home) as memory:
        for key, note in NOTES.items():
            memory.write(key, note, namespace="users/alice")
        memory.write("allergy", {"text": "Is allergic to cats", "kind": "health"}, namespace="users/bob")

        assert show(memory, "cycling") == ["commute"]
        assert show(memory, "cafe meetings", filter={"kind": "habit"}) == ["coffee"]
        assert show(memory, "food to avoid") == []


def by_meaning(memory):
    print("With the model, a query need share no word with the record:")
    assert show(memory, "food to avoid") == ["allergy"]

    receipt = memory.forget("allergy", namespace="users/alice")
    print(f"After a forget that answered {receipt.status}, the nearest that is left:")
    assert show(memory, "food to avoid") != ["allergy"]
    assert memory.search("pets", namespace="users/bob")[0].key == "allergy"


with tempfile.TemporaryDirectory() as folder:
    home = Path(folder) / "memory"
    by_words(home)
    try:
        memory = unghost.open(home, embed="local")
    except unghost.Error as error:
        print(f"Search by meaning was left out. {error}")
    else:
        with memory:
            by_meaning(memory)
