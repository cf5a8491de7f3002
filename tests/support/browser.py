"""Chromium from the PATH, with no way to the network."""

import shutil
from contextlib import closing, contextmanager

from support.stores import missing

_FLAGS = [
    "--disable-gpu",
    "--disable-lcd-text",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@contextmanager
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or missing("chromium on the PATH")
    with sync_playwright() as driver, closing(driver.chromium.launch(executable_path=program, args=_FLAGS)) as opened:
        yield opened
