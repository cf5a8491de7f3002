"""A collection in a local Chroma folder: `chroma:///DIR?collection=C`."""

from unghost.backends.chroma.adapter import connect

__all__ = ["connect"]
