from contextlib import ExitStack

import pytest

from support import estate


@pytest.fixture
def made(tmp_path):
    """Makes an estate of these stores, with Ann (u1041) and two others in each. Its home is the command line's."""
    with ExitStack() as stack:

        def make(*names, people=("u1041", "u10410", "u2000")):
            return stack.enter_context(estate.estate(tmp_path, names)).fill(*people)

        yield make
