"""A Google ADK agent whose user says "forget that". The model is a script, so it needs no key and no network."""

import asyncio
import tempfile

from google.adk import Agent, Runner
from google.adk.models import BaseLlm, LlmResponse
from google.genai import types

import unghost
from unghost.integrations.adk import UnghostMemoryService, UnghostSessionService, forget_tools


class Script(BaseLlm):
    """Stands in for a model, such as `model="gemini-flash-latest"`."""

    async def generate_content_async(self, llm_request, stream=False):
        last = llm_request.contents[-1].parts[0]
        if last.function_response:
            part = types.Part(text=last.function_response.response["summary"])
        elif last.text.startswith("Forget"):
            part = types.Part.from_function_call(name="memory_forget_mentions", args={"texts": ["303-555-0142"]})
        else:
            part = types.Part(text="Noted.")
        yield LlmResponse(content=types.Content(role="model", parts=[part]))


async def main(memory):
    sessions, memories = UnghostSessionService(memory), UnghostMemoryService(memory)
    agent = Agent(name="support", model=Script(model="script"), tools=forget_tools(memory))
    runner = Runner(app_name="shop", agent=agent, session_service=sessions, memory_service=memories)
    chat = {"user_id": "alice", "session_id": "chat-1"}
    await sessions.create_session(app_name="shop", **chat)

    for text in ("Ring me on 303-555-0142 about my refund.", "Forget 303-555-0142, please."):
        print("alice:", text)
        async for event in runner.run_async(**chat, new_message=types.UserContent(text)):
            if event.is_final_response():
                print("agent:", event.content.parts[0].text)
        await memories.add_session_to_memory(await sessions.get_session(app_name="shop", **chat))

    found = await memories.search_memory(app_name="shop", user_id="alice", query="refund")
    print("remembered:", [each.content.parts[0].text for each in found.memories])
    print("forgetting alice:", memory.forget_subject("alice").status)


with tempfile.TemporaryDirectory() as folder, unghost.open(folder) as opened:
    asyncio.run(main(opened))
