"""The README and the docs run, and their links lead somewhere.

A page's blocks share one namespace and one empty folder. The tutorial is followed step by step instead.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import unghost
from unghost import admin, extension
from unghost.rules.vocabulary import CAUTIONS, SIGNALS

from support import ROOT

INDEX = ROOT / "docs/README.md"
TUTORIAL = ROOT / "docs/start/tutorial.md"
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", *MANUAL]

FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
END_OF_STEP = "--- end of step ---\n"

needs_bash = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def fences(page):
    return FENCE.findall(page.read_text(encoding="utf-8"))


def blocks(page, language):
    return [code for marked, code in fences(page) if marked == language]


def pages_with(language):
    pages = [page for page in PAGES if page != TUTORIAL and blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=name_of)


def run(command, folder):
    """Run a command with this Python's `python` and `unghost` on the path, and return what it printed."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    ran = subprocess.run(command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


@pages_with("python")
def test_python_blocks(page, home, monkeypatch):
    monkeypatch.chdir(home.parent)
    code = "\n".join(blocks(page, "python"))
    assert "assert " in code
    exec(compile(code, page.name, "exec"), {"__name__": "__main__"})


@needs_bash
@pages_with("bash")
def test_shell_blocks(page, home):
    """Blocks marked `sh` install or run the tests, so they are left out."""
    run(["bash", "-euc", "\n".join(blocks(page, "bash"))], home.parent)


def is_as_shown(printed, shown):
    """Compare output with a page's. `...` stands for anything, and ids, times and counts other than 0 may differ."""

    def masked(text):
        return re.sub(r"\b[0-9a-f]{32}\b|\b[1-9][\d,:-]*( \d\d:\d\d)?", "#", text)

    pattern = ".*".join(re.escape(part) for part in masked(shown).split("..."))
    return re.fullmatch(pattern, masked(printed), re.DOTALL) is not None


@pytest.mark.parametrize(
    ("printed", "shown", "same"),
    [
        ("erased, 25 records of 2027-01-05 09:04Z\n", "erased, 24 records of 2026-12-29 21:38Z\n", True),
        ("Wrote /srv/before.db\nMore.\n", "Wrote .../before.db\n...\n", True),
        ("erased, 0 records\n", "erased, 24 records\n", False),
        ("absent, 24 records\n", "erased, 24 records\n", False),
        ("chat: []\nchat: ['Alder Lane']\n", "chat: []\n", False),
    ],
)
def test_output_is_compared_with_the_page(printed, shown, same):
    assert is_as_shown(printed, shown) is same


@needs_bash
def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch):
    """Save each Python block under the name in its first line, and run the `bash` blocks in one shell, all in order.

    Each `bash` block is followed by a `text` block with its output.
    """
    monkeypatch.setenv("UNGHOST_HOME", str(tmp_path / "not-this-home"))
    monkeypatch.delenv("UNGHOST_KEYS", raising=False)
    script = "exec 2>&1\n"
    for language, code in fences(TUTORIAL):
        if language == "python":
            file = re.match(r"# (\w+\.py)\n", code)[1]
            script += f"cat > {file} <<'END_OF_FILE'\n{code}END_OF_FILE\n"
        elif language == "bash":
            script += f"{code}echo {END_OF_STEP}"

    steps = run(["bash", "-euc", script], tmp_path).split(END_OF_STEP)[:-1]

    assert steps
    for printed, shown in zip(steps, blocks(TUTORIAL, "text"), strict=True):
        assert is_as_shown(printed, shown), f"The page shows:\n{shown}\nThe step printed:\n{printed}"
    assert not (tmp_path / "not-this-home").exists()


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_examples(example, home):
    assert "erased" in run([sys.executable, example], home.parent)


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def links(page):
    """Return the file and the anchor, which may be empty, of each link that stays in the repository."""
    found = re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    """Return the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    assert [file for file, _ in links(page) if not file.exists()] == []
    assert [(file, anchor) for file, anchor in links(page) if anchor and anchor not in anchors(file)] == []


def test_the_index_links_to_every_page():
    listed = {INDEX, *(file for file, _ in links(INDEX))}
    assert [name_of(page) for page in MANUAL if page not in listed] == []


def test_every_public_name_status_and_signal_is_documented():
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    calls = [name for name in dir(unghost.Memory) if not name.startswith("_")]
    names = [*unghost.__all__, *admin.__all__, *extension.__all__, *calls, *unghost.Status, *SIGNALS]
    names += [code for code, *_ in CAUTIONS.values()]
    assert [name for name in names if not re.search(rf"`(unghost\.)?{name}\b", text)] == []
