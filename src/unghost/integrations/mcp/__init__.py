"""The MCP server behind `unghost mcp`. The command and its tools are the interface; these modules are private."""

from unghost import extras

extras.require("mcp", "mcp")
