"""Start `unghost mcp` as an MCP client does, then remember, search and forget through its tools.

Needs the extra `mcp`. It works in a temporary folder.
"""

import asyncio
import sys
import tempfile

from mcp import Client, StdioServerParameters


async def main(home: str) -> None:
    arguments = ["-m", "unghost", "mcp", "--home", home, "--ns", "users/alice", "--subject", "alice"]
    async with Client(StdioServerParameters(command=sys.executable, args=arguments)) as client:

        async def call(tool: str, **given: str) -> dict:
            result = await client.call_tool(tool, given)
            if result.is_error:
                raise SystemExit(result.content[0].text)
            return result.structured_content

        print("Tools:", ", ".join(tool.name for tool in (await client.list_tools()).tools))
        await call("memory_write", key="home", value="Lives in Denver", ttl="30d")
        await call("memory_write", key="drink", value="Prefers green tea")

        [match] = (await call("memory_search", query="Where does she live?"))["items"]
        print("Found:", match["value"])

        outcome = await call("memory_forget", key=match["key"])
        print(f"{outcome['status']}: {outcome['summary']} (receipt {outcome['receipt_id']})")

        left = [item["key"] for item in (await call("memory_list"))["items"]]
        print("Left:", left)
        assert (outcome["status"], left) == ("erased", ["drink"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(f"{folder}/memory"))
