"""The README and the docs run. A page's blocks share one namespace and one empty folder."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import unghost
from unghost.rules.vocabulary import SIGNALS

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, language)], ids=lambda p: p.name)


@pages_with("python")
def test_python_blocks(page, home, monkeypatch):
    monkeypatch.chdir(home.parent)
    code = "\n".join(blocks(page, "python"))
    assert "assert " in code
    exec(compile(code, page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pages_with("bash")
def test_shell_blocks(page, home):
    """Blocks marked `sh` install or run the tests, so they are left out."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    script = "\n".join(blocks(page, "bash"))
    ran = subprocess.run(
        ["bash", "-euc", script], cwd=home.parent, env=os.environ | {"PATH": path}, capture_output=True
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_examples(example, home):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    ran = subprocess.run(
        [sys.executable, example], cwd=home.parent, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert (ran.returncode, "erased" in ran.stdout) == (0, True), ran.stdout + ran.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^):#]+)[)#]", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_status_and_signal_is_documented():
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    calls = [name for name in dir(unghost.Memory) if not name.startswith("_")]
    names = [*unghost.__all__, *calls, *unghost.Status, *SIGNALS]
    assert [name for name in names if not re.search(rf"`(unghost\.)?{name}\b", text)] == []
