"""Every target, by the name that the runner takes."""

from . import documents, keys, scanning

TARGETS = scanning.TARGETS | keys.TARGETS | documents.TARGETS
