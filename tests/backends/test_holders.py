import os
import subprocess
import sys

import pytest

from unghost.backends.holders import holders, refuse_if_held
from unghost.errors import BackendError

pytest.importorskip("psutil")


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "store" / "inner" / "file"
    path.parent.mkdir(parents=True)
    path.touch()
    return path


def test_another_process_is_seen_until_it_ends(tmp_path, file):
    code = "import sys; file = open(sys.argv[1]); print(flush=True); sys.stdin.read()"
    (tmp_path / "sto").mkdir()
    with subprocess.Popen([sys.executable, "-c", code, file], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        assert holders(tmp_path / "store", extra="all") == holders(file, extra="all") == {child.pid}
        assert holders(tmp_path / "sto", tmp_path / "missing", extra="all") == set()
        with pytest.raises(BackendError, match=str(child.pid)):
            refuse_if_held(tmp_path / "store", extra="all")
    assert holders(tmp_path / "store", extra="all") == set()


def test_this_process_counts_only_on_request(tmp_path, file):
    os.link(file, tmp_path / "other name")
    with open(tmp_path / "other name"):
        refuse_if_held(file, extra="all")
        with pytest.raises(BackendError, match="this process"):
            refuse_if_held(file, extra="all", by_this_process_too=True)
