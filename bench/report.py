"""Make docs/how-to/report.png from invented data, or with --requests time a report on a large home.

python bench/report.py [--keep DIR]
python bench/report.py --requests 100000
"""

import argparse
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import unghost
from unghost import report
from unghost.testing import FakeClock, LaggingShard

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support.browser import browser  # noqa: E402

PICTURE = ROOT / "docs" / "how-to" / "report.png"
DAY = 86400
POLICY = """
owner = "privacy@example.com"
deadline = "30d"

[namespaces.drafts]
scope = "visibility"
"""


def invent(home, clock):
    """Twelve weeks of an assistant's memory."""
    chance = random.Random(5)
    unghost.open(home, clock=clock).close()
    (home / "unghost.toml").write_text(POLICY)
    with unghost.open(home, clock=clock) as memory:
        for person in range(150):
            notes = [(f"note {n}", "invented") for n in range(chance.randint(3, 40))]
            memory.write_many(notes, namespace=f"users/p{person}", subjects=[f"p{person}"])
        memory.write_many([(f"turn {n}", "invented") for n in range(1840)], namespace="sessions", ttl="30d")
        memory.write_many([(f"turn {n}", "invented") for n in range(36)], namespace="recent", ttl="69d")
        memory.write_many([(f"draft {n}", "invented") for n in range(4)], namespace="drafts")
        for number in range(140):
            ask(memory, home, clock, number)
            clock.sleep(DAY / 2 + chance.uniform(-3600, 3600))
            if number == 100:
                memory.sweep()


def ask(memory, home, clock, number):
    reference, person = f"DSR-{1000 + number}", f"p{number}"
    if number in (68, 122):
        guarded(home, clock, reference, backups=None if number == 122 else [], purge=number == 122)
    elif number % 40 == 7:
        memory.forget(f"draft {number // 40}", namespace="drafts", reference=reference)
    elif number % 25 == 11:
        memory.forget_subject("unknown", reference=reference)
    elif number in (5, 20, 30, 45, 60, 75, 90, 130):
        hold = memory.hold(subject=person, reference=f"LEGAL-{number + 200}")
        memory.forget_subject(person, reference=reference)
        if number != 130:
            clock.sleep({5: 9 * DAY, 20: 2 * DAY, 30: 3 * DAY}.get(number, DAY / 5))
            memory.release(hold)
    else:
        memory.forget_subject(person, reference=reference)


def guarded(home, clock, reference, backups, purge):
    with unghost.Guard(LaggingShard(clock=clock), home=home, backups=backups, clock=clock) as guard:
        guard.write("address", "12 Alder Lane, Denver")
        clock.sleep(1)
        guard.forget("address", reference=reference, purge=purge)


def picture(folder):
    clock = FakeClock()
    invent(folder / "home", clock)
    with unghost.open(folder / "home", clock=clock) as memory:
        report.write(memory, folder / "report.html")
    with browser() as chromium:
        page = chromium.new_page(viewport={"width": 1040, "height": 800})
        page.goto((folder / "report.html").as_uri())
        clip = {"x": 0, "y": 0, "width": 1040, "height": page.locator("#holds").bounding_box()["y"]}
        page.screenshot(path=PICTURE, full_page=True, clip=clip)
    if shutil.which("pngquant"):
        subprocess.run(["pngquant", "--force", "--nofs", "--strip", "--output", PICTURE, "64", PICTURE], check=True)


def measure(folder, requests):
    with unghost.open(folder / "home") as memory:
        memory.write_many((f"k{number}", "invented") for number in range(requests))
        for number in range(requests):
            memory.forget(f"k{number}", reference=f"DSR-{number}")
        for name in ("report.html", "report.csv", "report.json", "report.zip"):
            start = time.perf_counter()
            report.write(memory, folder / name)
            print(f"{name}: {time.perf_counter() - start:.1f} s, {(folder / name).stat().st_size / 1e6:.1f} MB")
        start = time.perf_counter()
        report.verify(folder / "report.zip", memory.public_key())
        print(f"Verifying the zip takes {time.perf_counter() - start:.1f} s")
    with browser() as chromium:
        page, start = chromium.new_page(), time.perf_counter()
        page.goto((folder / "report.html").as_uri())
        page.screenshot()
        print(f"Chromium shows the page in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int)
    parser.add_argument("--keep", metavar="DIR", help="Copy the home and the reports to this new folder.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        if arguments.requests:
            measure(Path(temporary), arguments.requests)
        else:
            picture(Path(temporary))
        if arguments.keep:
            shutil.copytree(temporary, arguments.keep)
