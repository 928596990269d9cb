"""Posts each visit's start and end to a URL, from a background thread."""

import asyncio
import contextlib
import queue
import threading

import aiohttp

from firmware_app.camera.settings import escape_credentials, redact_source
from firmware_app.web.state_hub import StateHub, VisitEvent

_TIMEOUT_S = 5.0
_RETRY_DELAYS_S = (1.0, 5.0, 25.0)
_MAX_QUEUED_EVENTS = 100


class Webhook:
    """Delivers visit events in order, with retries. Events are dropped if the queue is full."""

    def __init__(self, url: str, hub: StateHub) -> None:
        self._url = url
        self._hub = hub
        self._queue: queue.Queue[dict[str, object]] = queue.Queue(_MAX_QUEUED_EVENTS)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="webhook", daemon=True)
        self.faults: dict[str, str | None] = {"webhook": None}

    def start(self) -> None:
        self._thread.start()
        self._hub.visit_events.add_listener(self._enqueue_event)

    def close(self) -> None:
        self._hub.visit_events.remove_listener(self._enqueue_event)
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(timeout=1)

    def _enqueue_event(self, event: VisitEvent) -> None:
        with contextlib.suppress(queue.Full):
            self._queue.put_nowait(event.message)

    def _run(self) -> None:
        while not (self._closing.is_set() and self._queue.empty()):
            with contextlib.suppress(queue.Empty):
                self._post_with_retries(self._queue.get(timeout=0.1))

    def _post_with_retries(self, message: dict[str, object]) -> None:
        for delay_s in (*_RETRY_DELAYS_S, 0):
            cause = asyncio.run(self._post_message(message))
            self.faults["webhook"] = cause and (
                f"The webhook at {redact_source(self._url)} {cause}. Check visits.webhook."
            )
            if not cause or self._closing.wait(delay_s):
                return

    async def _post_message(self, message: dict[str, object]) -> str | None:
        """Return the cause of a failure, or None. aiohttp's messages would expose the URL."""
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT_S)) as session,
                session.post(
                    escape_credentials(self._url), json=message, allow_redirects=False
                ) as response,
            ):
                return None if response.status < 300 else f"responds with status {response.status}"
        except aiohttp.ClientSSLError:
            return "has a certificate that is not trusted"
        except (aiohttp.ClientError, asyncio.TimeoutError, ValueError):
            return "does not answer"
