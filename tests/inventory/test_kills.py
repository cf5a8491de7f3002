"""Killed at any step, a request finishes when it is run again."""

import shutil
from itertools import count

import unghost

from support import estate as estates
from support.crashes import killed_at
from support.estate import rows


def test_a_request_that_is_killed_at_any_step_finishes_when_it_is_run_again(tmp_path, thorough):
    live, saved = tmp_path / "live", tmp_path / "saved"
    with estates.estate(live, ("tickets", "traces")) as estate:
        estate.fill("u1041", "u10410")
        with unghost.open(estate.home) as memory:
            memory.write("note", "Her own", subjects=["u1041"])
        estate.forget("u9999")  # So that the child has nothing left to import.
        shutil.copytree(live, saved)
        for point in count(0, 1 if thorough else 7):
            shutil.rmtree(live)
            shutil.copytree(saved, live)
            died = killed_at(point, lambda: estate.forget("u1041", reference="DSR-7"))
            receipt = estate.forget("u1041", reference="DSR-7")
            assert rows(receipt) == {"tickets": ("erased", 2), "traces": ("erased", 2), "home": ("erased", 1)}, point
            assert (receipt.cautions, estate.left_of("u1041")) == ((), set()), point
            assert estate.counts("u10410") == {"tickets": 2, "traces": 2}
            with estate.open() as stores:
                assert (stores.memory.cases(), stores.memory.receipts("DSR-7")[-1].id) == ([], receipt.id), point
            if not died:
                assert point > 50
                return
