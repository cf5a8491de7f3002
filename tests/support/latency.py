"""A proxy on loopback that adds a round trip, as a network would."""

import asyncio
import threading
from contextlib import contextmanager, suppress


@contextmanager
def delayed(port, round_trip):
    """Yield a port that leads to this one, half of the round trip later in each direction."""

    async def carry(source, target):
        try:
            with suppress(OSError):
                while data := await source.read(1 << 20):
                    loop.call_later(round_trip / 2, target.write, data)
        finally:
            loop.call_later(round_trip, target.close)

    async def serve(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    async def end():
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await asyncio.sleep(0.1 + round_trip)

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(serve, "127.0.0.1", 0))
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        asyncio.run_coroutine_threadsafe(end(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()
        loop.close()
