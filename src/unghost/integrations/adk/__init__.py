"""For Google's Agent Development Kit: a session service and a memory service in a `Memory`, and tools that forget."""

# ruff: noqa: E402
from unghost.extras import require

require("google.adk", "adk")

from unghost.integrations.adk.memories import UnghostMemoryService
from unghost.integrations.adk.sessions import UnghostSessionService
from unghost.integrations.adk.tools import forget_tools

__all__ = ["UnghostMemoryService", "UnghostSessionService", "forget_tools"]
