"""Anthropic's memory tool, with its files kept in a `Memory`."""

from unghost.extras import require

require("anthropic", "anthropic")

from unghost.integrations.anthropic.tool import AsyncUnghostMemoryTool, UnghostMemoryTool  # noqa: E402

__all__ = ["AsyncUnghostMemoryTool", "UnghostMemoryTool"]
