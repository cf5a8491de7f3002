"""Anthropic's tool runner writes a note, corrects it and deletes it. Needs the extra `anthropic`.

The model is a script behind a mock transport, so nothing leaves this process. For the real one, use
`anthropic.Anthropic()` as the client.
"""

import json

import anthropic
import httpx2

import unghost
from unghost.integrations.anthropic import UnghostMemoryTool

NOTE = "/memories/home.md"


def scripted_client(command):
    """A model that sends one command, and then repeats the tool's answer."""

    def answer(request):
        last = json.loads(request.content)["messages"][-1]["content"]
        if isinstance(last, str):
            block, stop = {"type": "tool_use", "id": "toolu_1", "name": "memory", "input": command}, "tool_use"
        else:
            block, stop = {"type": "text", "text": last[0]["content"]}, "end_turn"
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "scripted", "content": [block]}
        return httpx2.Response(
            200, json=message | {"stop_reason": stop, "usage": {"input_tokens": 0, "output_tokens": 0}}
        )

    return anthropic.Anthropic(api_key="unused", http_client=httpx2.Client(transport=httpx2.MockTransport(answer)))


def say(tool, text, **command):
    reply = (
        scripted_client(command)
        .beta.messages.tool_runner(
            model="scripted", max_tokens=1024, messages=[{"role": "user", "content": text}], tools=[tool]
        )
        .until_done()
    )
    print(f"> {text}\n{reply.content[0].text}\n")


with unghost.open("./memory") as memory:
    tool = UnghostMemoryTool(memory, namespace="users/alice", subjects=["alice"])

    say(tool, "I live in Denver.", command="create", path=NOTE, file_text="Lives in Denver.")
    assert [found.key for found in memory.search("Denver", namespace="users/alice")] == ["home.md"]

    say(tool, "I moved to Oslo.", command="str_replace", path=NOTE, old_str="Denver", new_str="Oslo")
    assert memory.search("Denver") == []

    say(tool, "Forget where I live.", command="delete", path=NOTE)
    assert memory.search("Oslo") == []
    print("Receipts:", *(receipt.status for receipt in memory.receipts()))
