"""One run of a framework's agent has a `Run` in each home that it uses."""

from unghost.extension import Extension, Run


def run_in(home: Extension, begun: list[Run]) -> Run:
    """Return the run of this home among those that have begun, or begin one and add it."""
    if not any(map(home.has_run, begun)):
        begun.append(home.begin_run())  # If two threads do, both use the first.
    return next(filter(home.has_run, begun))
