"""The routes of the page and the HTTP API.

Authentication uses no cookies, so a cross-site request carries no ambient credentials.
"""

import asyncio
import contextlib
import hmac
import json
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from aiohttp import web

from firmware_app.errors import FollowcamError
from firmware_app.estimation.relocalization.panorama import render_panorama
from firmware_app.framing.commands import QueuedCommand, parse_command
from firmware_app.images import to_jpeg
from firmware_app.web.connections import ConnectionLimiter
from firmware_app.web.event_stream import EventStream
from firmware_app.web.identities_api import IdentitiesApi
from firmware_app.web.jpeg_cache import JpegCache, JpegVariant
from firmware_app.web.metrics import format_metrics
from firmware_app.web.page import render_page
from firmware_app.web.recordings_api import RecordingsApi
from firmware_app.web.state_hub import StateHub

MAX_VIEWERS = 8
MAX_BODY_BYTES = 4096
_WRITE_TIMEOUT_S = 10.0
_MJPEG_PART = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n"
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def build_error_response(status: int, message: str) -> web.Response:
    return web.json_response(
        {"error": message},
        status=status,
        headers={"WWW-Authenticate": "Bearer"} if status == 401 else None,
    )


class HttpApi:
    """Request handlers, behind a bearer-token check and a same-origin check."""

    def __init__(
        self, hub: StateHub, jpeg_cache: JpegCache, connections: ConnectionLimiter, token: str
    ) -> None:
        self._hub = hub
        self._jpeg_cache = jpeg_cache
        self._token = token.encode()
        self._connections = connections
        self._viewer_count = 0

    def build_application(self) -> web.Application:
        @web.middleware
        async def authorize_request(request: web.Request, handler: Handler) -> web.StreamResponse:
            if not self._is_authorized(request):
                if request.path == "/":
                    return render_page("locked", 401)
                advice = "`followcam ctl url --config FILE` prints a URL that includes it."
                return build_error_response(401, f"The token is missing or incorrect. {advice}")
            self._connections.mark_authenticated(request.transport)
            origin = request.headers.get("Origin")
            if origin and origin.partition("://")[2] != request.host:
                return build_error_response(403, "Cross-origin requests are not allowed.")
            try:
                return await handler(request)
            except FollowcamError as error:
                return build_error_response(503 if request.method == "GET" else 400, str(error))
            except web.HTTPClientError as error:
                return build_error_response(error.status, error.reason)

        async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
            response.headers.update(_HEADERS)

        app = web.Application(middlewares=[authorize_request], client_max_size=MAX_BODY_BYTES)
        app.on_response_prepare.append(add_headers)
        app.router.add_get("/", self._get_page)
        app.router.add_get("/api/status", self._get_status)
        app.router.add_get("/api/snapshot.jpg", self._get_snapshot)
        app.router.add_get("/api/shot.jpg", self._get_snapshot)
        app.router.add_get("/api/room", self._get_zone_map)
        app.router.add_get("/api/stream.mjpg", self._stream_mjpeg, allow_head=False)
        app.router.add_get("/metrics", self._get_metrics)
        app.add_routes(RecordingsApi(self._hub).build_routes())
        app.add_routes(IdentitiesApi(self._hub, _read_json_body).build_routes())
        app.router.add_get("/api/panorama.jpg", self._get_panorama)
        events = EventStream(self._hub, self._connections)
        app.router.add_get("/api/events", events.stream_events, allow_head=False)
        app.router.add_get("/api/settings", self._handle_preferences)
        app.router.add_post("/api/settings", self._handle_preferences)
        app.router.add_post("/api/{do}", self._post_command)
        app.router.add_post("/api/{do}/{name}", self._post_command)
        return app

    def _is_authorized(self, request: web.Request) -> bool:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer":  # browsers and media players can only put it in the URL
            token = request.query.get("token", "") if request.method == "GET" else ""
        return hmac.compare_digest(token.strip().encode(errors="replace"), self._token)

    @contextlib.contextmanager
    def _reserve_viewer_slot(self) -> Iterator[None]:
        if self._viewer_count >= MAX_VIEWERS:
            raise FollowcamError(f"{MAX_VIEWERS} others are watching already. Wait, or close one.")
        self._viewer_count += 1
        try:
            yield
        finally:
            self._viewer_count -= 1

    async def _get_page(self, _: web.Request) -> web.Response:
        return render_page("page")

    async def _get_status(self, _: web.Request) -> web.Response:
        return web.json_response(self._hub.latest.status.to_json())

    async def _get_zone_map(self, _: web.Request) -> web.Response:
        if self._hub.zone_map is None:
            raise FollowcamError("Presets and zones need a head. Add a `gimbal` section.")
        return web.json_response(self._hub.zone_map.json_fields)

    async def _get_metrics(self, _: web.Request) -> web.Response:
        text = format_metrics(self._hub.latest.status, self._jpeg_cache.encoded_count)
        return web.Response(text=text)

    async def _get_snapshot(self, request: web.Request) -> web.Response:
        self._jpeg_cache.retain_frame(_parse_frame_number(request, "retain"))
        if "everyone" in request.query:
            self._hub.objects_requested_s = time.monotonic()
        with self._reserve_viewer_slot():
            number = _parse_frame_number(request, "after")
            variant: JpegVariant = "reduced" if "reduced" in request.query else "full"
            variant = "shot" if request.path == "/api/shot.jpg" else variant
            jpeg, status = await self._jpeg_cache.get_latest(number, variant)
        return web.Response(
            body=jpeg,
            content_type="image/jpeg",
            headers={"Followcam-Status": json.dumps(status.to_json())},
        )

    async def _stream_mjpeg(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(
            headers={"Content-Type": "multipart/x-mixed-replace; boundary=frame"}
        )
        with (
            self._reserve_viewer_slot(),
            contextlib.suppress(ConnectionError, asyncio.TimeoutError),
        ):
            self._connections.remove_transport(request.transport)
            await response.prepare(request)
            number = -1
            while request.transport:
                with contextlib.suppress(FollowcamError):  # stay open during a camera fault
                    jpeg, status = await self._jpeg_cache.get_latest(number, "shot")
                    part = _MJPEG_PART % (len(jpeg), jpeg)
                    await asyncio.wait_for(response.write(part), _WRITE_TIMEOUT_S)
                    number = status.frame_count
                    continue
                await asyncio.sleep(0.5)
        if request.transport:
            request.transport.abort()
        return response

    async def _get_panorama(self, _: web.Request) -> web.Response:
        if (source := self._hub.get_panorama()) is None:
            raise FollowcamError("There is no panorama without a head and a camera image.")
        image, to_pose = await asyncio.to_thread(render_panorama, source)
        jpeg = await asyncio.to_thread(to_jpeg, image)
        headers = {"Followcam-Pose": json.dumps(to_pose)}
        return web.Response(body=jpeg, content_type="image/jpeg", headers=headers)

    async def _handle_preferences(self, request: web.Request) -> web.Response:
        if (preferences := self._hub.preferences) is None:
            raise FollowcamError("This run has no settings to change.")
        if request.method == "POST":
            changes = await _read_json_body(request)
            await asyncio.to_thread(preferences.update_values, changes, self._hub.labels)
        return web.json_response({"settings": preferences.values, "classes": self._hub.labels})

    async def _post_command(self, request: web.Request) -> web.Response:
        command = parse_command(await _read_json_body(request) | dict(request.match_info))
        frames = () if command.frame is None else self._jpeg_cache.get_frames_since(command.frame)
        number = self._hub.submit_command(QueuedCommand(command, frames))
        return web.json_response({"accepted": command.do, "number": number})


def _parse_frame_number(request: web.Request, parameter: str) -> int:
    """Return the query `parameter`, or -1, which matches no frame, if it is absent or malformed."""
    text = request.query.get(parameter, "")
    return int(text[:18]) if text.isdecimal() else -1


async def _read_json_body(request: web.Request) -> dict[str, Any]:
    try:
        return {**json.loads(await request.read() or b"{}")}
    except (ValueError, TypeError, RecursionError):
        raise FollowcamError("The request body must be a JSON object, or empty.") from None
