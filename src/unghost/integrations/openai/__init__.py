"""A session of the OpenAI Agents SDK, with its items kept in a `Memory`."""

from unghost.extras import require

require("agents", "openai")

from unghost.integrations.openai.session import UnghostSession  # noqa: E402

__all__ = ["UnghostSession"]
