import os
from contextlib import nullcontext

import pytest
from hypothesis import HealthCheck, settings

import unghost
from unghost.store.erasure import late_writes

from support import Clock, sides
from support.cli import runner
from support.servers import cluster_home, either_way, pooler, postgres, s3, start_s3_early, starting_s3, vault  # noqa: F401
from support.sides.plugin import (  # noqa: F401
    data_server,
    keys_server,
    pair,
    pytest_collection_modifyitems,
    pytest_configure,
)


def pytest_addoption(parser):
    parser.addoption("--sides", choices=sides.PAIRS, default=sides.PAIRS[0], help="Where homes keep data and keys.")
    parser.addoption("--thorough", action="store_true", help="Every fault at every step, as `make soak` does.")


@pytest.hookimpl(specname="pytest_collection_modifyitems")
def pytest_longest_first(items):
    """The docs take longest and are collected last, when the other workers would only wait for them."""
    items.sort(key=lambda item: item.path.name != "test_docs.py")


os.environ.update(LANGSMITH_TRACING="false", MEM0_TELEMETRY="False", ANONYMIZED_TELEMETRY="False")
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", OPENAI_AGENTS_DISABLE_TRACING="1")

# No test finds the developer's own AWS account, or asks a metadata service for one.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
os.environ.update(BOTO_CONFIG=os.devnull)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def home(tmp_path, monkeypatch, pair):  # noqa: F811
    """Also the CLI's home, so that no test can touch the real one."""
    data, keys = sides.address(tmp_path / "home")
    monkeypatch.setenv("UNGHOST_HOME", data)
    monkeypatch.delenv("UNGHOST_KEYS", raising=False)
    if sides.on_server("data") or sides.on_server("keys"):
        monkeypatch.setenv("UNGHOST_KEYS", keys)
    return tmp_path / "home"


@pytest.fixture
def thorough(request):
    return request.config.getoption("thorough")


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def memory(home, clock):
    with unghost.open(home, clock=clock) as opened:
        yield opened


@pytest.fixture
def other(home, clock, memory):
    """A second client of the same home."""
    with unghost.open(home, clock=clock) as opened:
        yield opened


@pytest.fixture
def elsewhere(memory, home, clock, monkeypatch):
    """Forgets as another process does, which knows nothing of this one's writes and runs."""
    with unghost.open(home, clock=clock) as other:
        overtaking = late_writes.overtaking

        def only_in_this_process(storage, *arguments):
            return nullcontext() if storage is other._home._storage else overtaking(storage, *arguments)

        monkeypatch.setattr(late_writes, "overtaking", only_in_this_process)
        yield other


@pytest.fixture
def cli(home, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return runner(capsys, monkeypatch, tmp_path)
