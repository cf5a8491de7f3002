"""A proxy on loopback that adds a round trip, as a network would."""

import asyncio
import threading
from contextlib import contextmanager, suppress


@contextmanager
def delayed(port, round_trip, cut=None):
    """Yield a port that leads to this one, or to a function's, half of the round trip later in each direction.

    While the event `cut` is set nothing gets through, and neither end is told. What was sent arrives afterwards.
    """

    async def connected():
        while cut and cut.is_set():
            await asyncio.sleep(0.02)

    async def carry(source, target):
        try:
            with suppress(OSError):
                while data := await source.read(1 << 20):
                    await connected()
                    loop.call_later(round_trip / 2, target.write, data)
            await connected()
        finally:
            loop.call_later(round_trip, target.close)

    async def serve(reader, writer):
        serving.append(asyncio.current_task())  # The loop keeps only a weak reference.
        try:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port() if callable(port) else port)
            await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))
        except (OSError, asyncio.CancelledError):
            writer.close()

    async def end():
        for task in serving:
            task.cancel()
        await asyncio.sleep(0.1 + round_trip)

    loop, serving = asyncio.new_event_loop(), []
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
