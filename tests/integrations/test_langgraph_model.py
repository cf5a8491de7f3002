"""The state machine of conversations, briefly. `make soak` runs it for longer."""

from contextlib import nullcontext

import pytest

from unghost.store.about import echoes
from unghost.store.erasure import passages, redact

from support import posix_only
from support.model.running import run

pytest.importorskip("langgraph")

from support.model.conversations import Conversations

pytestmark = posix_only


def test_threads_do_what_the_model_does(home):
    run(home.parent, 0, 6, shrink=False, machine=Conversations, steps=25)


SABOTAGE = {
    "a chosen message that stays": (passages, "without", lambda layout, key, value, *rest: value),
    "an echo that is saved": (echoes.Echoes, "__call__", lambda self, drafts, run: drafts),
    "a bystander that loses its backups": (redact.History, "may_have_had", lambda *arguments, **options: True),
}


@pytest.mark.parametrize("fault", [*SABOTAGE, None])
def test_the_machine_finds(home, monkeypatch, fault):
    if fault:
        monkeypatch.setattr(*SABOTAGE[fault])
    steps = Conversations(home.parent / "run")
    life = [
        lambda: steps.say("first", "alder", "birch", True, "sync"),
        lambda: steps.forget_mentions("alice", "birch", True),
        lambda: steps.forget_about("alice", 0),
        lambda: steps.ask_the_agent("first", 0, "sync"),
    ]
    with pytest.raises(AssertionError) if fault else nullcontext():
        for step in life:
            step()
            steps.all_is_as_promised()
    steps.teardown()
