"""The HTTP server's thread."""

import asyncio
import contextlib
import logging
import sys
import threading
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

from aiohttp import web

from firmware_app.errors import FollowcamError
from firmware_app.files import escape_non_utf8
from firmware_app.storage.state import load_token
from firmware_app.web.api import HttpApi, build_error_response
from firmware_app.web.client import ApiClient, build_page_url
from firmware_app.web.connections import ConnectionLimiter
from firmware_app.web.jpeg_cache import JpegCache
from firmware_app.web.settings import WebSettings
from firmware_app.web.state_hub import StateHub

log = logging.getLogger(__name__)
_RETRY_S = 2.0


class _JsonErrorHandler(web.RequestHandler):  # type: ignore[type-arg, unused-ignore]
    def __init__(self, server: Any) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(server, loop=loop, access_log=None, keepalive_timeout=15)  # type: ignore[arg-type, unused-ignore]

    def handle_error(self, request: Any, status: int = 500, *_: Any, **__: Any) -> web.Response:
        """Report in JSON the errors that aiohttp raises before routing."""
        response = build_error_response(status, f"{HTTPStatus(status).phrase}. Check the request.")
        response.force_close()
        return response


class WebServer:
    """Serves the API in its own thread. On failure it reports a fault and retries every 2 s."""

    def __init__(self, settings: WebSettings, state_dir: Path, hub: StateHub) -> None:
        self._settings = settings
        self._state_dir = state_dir
        self._hub = hub
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="web", daemon=True)
        self._fault: str | None = None
        # aiohttp would log malformed requests, including their tokens.
        logging.getLogger("aiohttp").setLevel(logging.CRITICAL)

    @property
    def faults(self) -> dict[str, str | None]:
        return {"web server": self._fault}

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(timeout=2)

    def _run(self) -> None:
        settings = self._settings
        while not self._closing.is_set():
            try:
                asyncio.run(self._serve_requests())
            except FollowcamError as error:
                self._fault = escape_non_utf8(f"The web page is off. {error}")
            except Exception as error:  # no server error may stop tracking
                self._fault = (
                    f"Cannot serve the web page on {settings.host}:{settings.port} ({error}). "
                    "Check web.host, and give each camera its own web.port."
                )
            self._closing.wait(_RETRY_S)

    async def _serve_requests(self) -> None:
        settings = self._settings
        token = settings.token or load_token(self._state_dir, create=True)
        with contextlib.closing(JpegCache(self._hub)) as jpeg_cache:
            connections = ConnectionLimiter()
            app = HttpApi(self._hub, jpeg_cache, connections, token).build_application()
            runner = web.AppRunner(app, shutdown_timeout=0.1)
            await runner.setup()
            assert runner.server
            try:
                listener = await connections.create_server(
                    partial(_JsonErrorHandler, runner.server), settings.host, settings.port
                )
                with contextlib.closing(listener):
                    self._fault = None
                    self._log_page_url()
                    await asyncio.to_thread(self._closing.wait)
            finally:
                await runner.cleanup()

    def _log_page_url(self) -> None:
        """Log the page's URL, with the token only if stderr is a terminal."""
        if sys.stderr.isatty():
            log.info("The web page is at %s", ApiClient(self._settings, self._state_dir).page_url)
        else:
            advice = "`followcam ctl url --config FILE` adds the token"
            log.info("The web page is at %s (%s)", build_page_url(self._settings), advice)
