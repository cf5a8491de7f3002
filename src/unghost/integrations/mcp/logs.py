"""Keeping requests out of the log. A client saves the server's standard error in a file that no forget reaches."""

import logging
from typing import Any


def withhold_foreign_messages() -> None:
    """For the whole process. What another package logs or warns of may quote a value, so only its place is kept.

    It is done where records are made, since a package may have handlers of its own.
    """
    make = logging.getLogRecordFactory()

    def without_text(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make(*arguments, **options)
        if str(record.name).partition(".")[0] != "unghost":
            raised = f", {record.exc_info[0].__name__}" if record.exc_info and record.exc_info[0] else ""
            record.msg = f"{record.levelname} from {record.name}, line {record.lineno}{raised} (text withheld)"
            record.args = record.exc_info = record.stack_info = None
        return record

    logging.setLogRecordFactory(without_text)
    logging.captureWarnings(True)
    logging.basicConfig(level=logging.WARNING, format="unghost: %(message)s", force=True)
