"""The subject's state in each frame, as server-sent events."""

import asyncio
import contextlib
import json
from typing import Any

from aiohttp import web

from firmware_app.errors import FollowcamError
from firmware_app.web.connections import ConnectionLimiter
from firmware_app.web.state_hub import StateHub

MAX_LISTENERS = 16
_MAX_BUFFERED_BYTES = 1 << 15  # beyond the kernel's buffer; a slower client misses events
_HEARTBEAT_S = 1.0


class EventStream:
    """Serves /api/events, with a comment line as a heartbeat while there are no frames."""

    def __init__(self, hub: StateHub, connections: ConnectionLimiter) -> None:
        self._hub = hub
        self._connections = connections
        self._listener_count = 0

    async def stream_events(self, request: web.Request) -> web.StreamResponse:
        if self._listener_count >= MAX_LISTENERS:
            raise FollowcamError(
                f"The limit of {MAX_LISTENERS} event listeners is reached. Close one."
            )
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()

        def enqueue_event(event: dict[str, Any]) -> None:
            with contextlib.suppress(RuntimeError):  # the server has just closed
                loop.call_soon_threadsafe(queue.put_nowait, event)

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        self._connections.remove_transport(request.transport)
        self._listener_count += 1
        self._hub.subject_events.add_listener(enqueue_event)
        try:
            await response.prepare(request)
            while transport := request.transport:
                heartbeat = loop.call_later(_HEARTBEAT_S, queue.put_nowait, None)
                event = await queue.get()
                heartbeat.cancel()
                if transport.get_write_buffer_size() < _MAX_BUFFERED_BYTES:
                    text = f"data: {json.dumps(event)}" if event else ": no picture"
                    await response.write(f"{text}\n\n".encode())
        except ConnectionError:
            pass
        finally:
            self._hub.subject_events.remove_listener(enqueue_event)
            self._listener_count -= 1
        return response
