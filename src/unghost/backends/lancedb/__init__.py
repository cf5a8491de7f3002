"""A table in a local LanceDB folder: `lancedb:///DIR?table=T&key=COLUMN`."""

from unghost.backends.lancedb.adapter import connect

__all__ = ["connect"]
