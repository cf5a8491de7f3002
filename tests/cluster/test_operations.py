"""`make cluster`, and the commands on the cluster that it starts."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import ROOT, posix_only
from support.stores.langgraph_postgres import programs
from support.vault import program

SESSION = """
unghost write tz America/Denver --ns users/alice --subject alice
unghost write tz Europe/Oslo --ns users/bob --subject bob
echo 'owner = "privacy"' | unghost policy -
unghost backup monday.db
unghost forget --subject alice --yes --json > receipt.json
unghost verify receipt.json --require erased
unghost restore monday.db
unghost report report.html
unghost doctor
"""


@pytest.fixture
def folder():
    """For root, PostgreSQL runs under an account that cannot enter pytest's folders."""
    programs(), program()
    yield (made := Path(tempfile.mkdtemp(prefix="unghost-cluster-")))
    deploy("stop", made)
    shutil.rmtree(made)


def deploy(*arguments):
    return subprocess.run([sys.executable, ROOT / "deploy/cluster.py", *arguments], capture_output=True, text=True)


@posix_only
@pytest.mark.parametrize("keys", ["vault", "bucket"])
def test_the_cluster_serves_the_commands_and_keeps_its_data_through_a_stop(folder, tmp_path, keys, request):
    if keys == "bucket":
        request.getfixturevalue("starting_s3")  # For its skip.

    def shell(script, *options):
        started = deploy("start", folder, *options)
        assert started.returncode == 0, started.stderr
        lines = f'PATH="{Path(sys.executable).parent}:$PATH"\n{started.stdout}{script}'
        ran = subprocess.run(["bash", "-euc", lines], cwd=tmp_path, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout

    assert "1 connected" in shell(SESSION, "--keys", keys)
    assert f"Stopped: primary, standby, {keys}." in deploy("stop", folder).stdout
    found = shell("unghost search 'Oslo Denver'; unghost policy")
    assert ("Europe/Oslo" in found, "Denver" in found, "privacy" in found) == (True, False, True)


@posix_only
def test_a_folder_with_other_files_is_refused(folder):
    (folder / "notes.txt").touch()
    assert "holds other files" in deploy("start", folder).stderr
