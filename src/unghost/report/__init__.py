"""The report on a home, for the owner of its policy."""

from unghost.report.files import write
from unghost.report.model import Report

__all__ = ["Report", "write"]
