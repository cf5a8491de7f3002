"""Two people talk to an agent, and one asks to be forgotten. Needs the extra `openai`.

The model is a script, so nothing leaves this process. For a real one, leave out `model=`.
"""

import asyncio

from agents import Agent, Runner, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message

import unghost
from unghost.integrations.openai import UnghostSession

set_tracing_disabled(True)  # A trace is a copy of the conversation that no forget here can reach.


async def main():
    replies = ["Noted.", "Noted.", "In Denver."]
    agent = Agent(name="Assistant", model=ScriptedModel([[assistant_message(reply)] for reply in replies]))

    async with unghost.aopen("./memory") as memory:
        alice = UnghostSession("chat-1", memory, subjects=["alice"])
        bob = UnghostSession("chat-2", memory, subjects=["bob"])
        for session, text in [(alice, "I live in Denver."), (bob, "I like tea."), (alice, "Where do I live?")]:
            result = await Runner.run(agent, text, session=session)
            print(f"{session.session_id}> {text}\n{result.final_output}")

        receipt = await memory.forget_subject("alice")
        print(f"\n{receipt.status}: {receipt.summary}")
        assert await alice.get_items() == []
        print(f"chat-2 still has {len(await bob.get_items())} items.")


asyncio.run(main())
