"""The whole life of a memory, with invented people."""

import json
import shutil
import time
from collections import Counter

import unghost

from support import DAY, Clock, contents, problems
from support.reader import payloads

PEOPLE = [f"{number:03}" for number in range(220)]
LEAVING, STAYING, HELD = PEOPLE[:200], PEOPLE[200:], "007"


def lines_of(person):
    about = {"namespace": ["users", person], "subjects": [person]}
    return [
        {"key": "address", "value": f"{person} Alder Lane", **about},
        {"key": "chat", "value": {"said": f"My locker is {person}"}, "ttl": "30d", **about},
    ]


def owners_in(backup, home):
    """Whose records a reader that obeys no tombstone can open in the backup, and how many."""
    (folder := backup.with_suffix("")).mkdir(exist_ok=True)
    shutil.copy(backup, folder / "memory.db")
    found = payloads(folder, home / "keys", try_every_key=False)
    return Counter(person for payload in found for person in payload["subjects"])


def test_the_whole_story(cli, home, tmp_path):
    # Import.
    source = "\n".join(json.dumps(line) for person in PEOPLE for line in lines_of(person))
    assert cli("import", "-", "--json", stdin=source.encode()).json["imported"] == 440

    # Summarise. The agent keeps the home open from here to the end.
    with unghost.open(home, clock=(clock := Clock(time.time()))) as memory:
        for person in PEOPLE:
            sources = [record.ref for record in memory.records(("users", person))]
            memory.write(person, f"Lives at {person} Alder Lane", namespace="summaries", derived_from=sources)
        bystanders = [record for record in memory.records() if record.subjects[0] in STAYING]
        assert (len(contents(memory)), len(bystanders), len(memory.search("alder", limit=None))) == (660, 60, 440)

        # Back up.
        backup = tmp_path / "last-night.db"
        assert cli("backup", backup, "--json").json["rows"] == 660
        assert owners_in(backup, home) == dict.fromkeys(PEOPLE, 3)

        # Hold one person, who then says one more thing.
        hold = cli("hold", "--subject", HELD, "--reference", "CASE-77", "--json").json["id"]
        memory.write("late", "I never signed it", namespace=("users", HELD), subjects=[HELD])

        # Forget 200 from a spreadsheet.
        rows = [f"{person},DSR-{1000 + number}" for number, person in enumerate(LEAVING)]
        (tmp_path / "requests.csv").write_text("\r\n".join(["subject,reference", *rows]), encoding="utf-8-sig")
        ran = cli("forget", "--from", "requests.csv", "--yes", "--json")
        assert (ran.code, ran.json["count"]) == (1, 601)
        receipts = memory.receipts()
        assert Counter((each.status, each.count) for each in receipts) == {("erased", 3): 199, ("held", 4): 1}
        assert [(case.status, case.reference) for case in memory.cases()] == [("held", "DSR-1007")]
        assert memory.records() == bystanders
        assert owners_in(backup, home) == dict.fromkeys([*STAYING, HELD], 3)
        evidence = memory.export(subject=HELD)
        assert [line["held"] for line in evidence] == [True] * 4

        # Something goes wrong, and the backup is restored.
        memory.write("address", "overwritten by mistake", namespace=("users", STAYING[0]))
        ran = cli("restore", backup, "--yes", "--json")
        assert (ran.code, ran.json["pending"], ran.json["ledger_lost"]) == (0, False, 0)
        counts = {name: number for name, number in ran.json["counts"].items() if number}
        assert counts == {"restored": 60, "changes_undone": 1, "kept_for_holds": 4, "still_forgotten": 597}
        assert (memory.records(), len(memory.search("alder", limit=None))) == (bystanders, 40)
        assert (memory.receipts(), memory.export(subject=HELD)) == (receipts, evidence)
        assert [(each.id, each.reference) for each in memory.holds()] == [(hold, "CASE-77")]
        assert [case.status for case in memory.cases()] == ["held"]
        assert (
            cli("import", "-", "--ns", "again", "--json", stdin=source.encode().split(b"\n")[0]).json["imported"] == 0
        )

        # Release.
        ran = cli("release", hold, "--json")
        assert (ran.code, [(each["status"], each["count"]) for each in ran.json["receipts"]]) == (0, [("erased", 4)])
        assert [each.status for each in memory.receipts("DSR-1007")] == ["held", "erased"]
        assert (memory.cases(), memory.holds(), memory.export(subject=HELD)) == ([], [], [])

        # Sweep: now, and when the chats have expired.
        ran = cli("sweep", "--json")
        assert (ran.code, ran.json["expired"], memory.records()) == (0, 0, bystanders)
        clock.advance(31 * DAY)
        swept = memory.sweep()
        assert (swept.expired, [receipt.status for receipt in swept.receipts]) == (20, ["erased"])
        assert memory.records() == [record for record in bystanders if record.key != "chat"]
        assert problems(memory) == []

    ran = cli("forget", "--from", "requests.csv", "--yes", "--json")
    assert (ran.code, ran.json["statuses"]["erased"]) == (0, 200)
    for copy in (backup, *(home / "replaced").glob("*.db")):
        assert owners_in(copy, home) == dict.fromkeys(STAYING, 2)
