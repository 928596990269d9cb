"""The HTTP routes that list, serve and delete visits and recordings."""

import asyncio
import re

from aiohttp import web

from firmware_app.errors import FollowcamError
from firmware_app.storage.recordings import NAME_PATTERN, RecordingKind, Recordings
from firmware_app.storage.visits import describe_video, describe_visit
from firmware_app.web.state_hub import StateHub

_DEFAULT_PAGE_SIZE = 50
_MAX_PAGE_SIZE = 200
_KINDS: dict[str, RecordingKind] = {"visits": "visit", "recordings": "video"}
_DESCRIBERS = {"visits": describe_visit, "recordings": describe_video}
_CONTENT_TYPES = {"jpg": "image/jpeg", "mp4": "video/mp4", "mkv": "video/x-matroska"}


class RecordingsApi:
    """Handlers for /api/visits and /api/recordings, with cursor pagination."""

    def __init__(self, hub: StateHub) -> None:
        self._hub = hub

    def build_routes(self) -> list[web.RouteDef]:
        kind = "/api/{kind:visits|recordings}"
        return [
            web.get(kind, self._list_items),
            web.get(kind + "/{name}", self._get_item),
            web.get(
                kind + "/{name}/{stem:picture|clip|video}.{suffix:jpg|mp4|mkv}", self._get_file
            ),
            web.delete(kind + "/{name}", self._delete_item),
        ]

    @property
    def _recordings(self) -> Recordings:
        assert self._hub.recordings
        return self._hub.recordings

    async def _list_items(self, request: web.Request) -> web.Response:
        kind = request.match_info["kind"]
        before = request.query.get("before")
        limit = request.query.get("limit", str(_DEFAULT_PAGE_SIZE))
        if not re.fullmatch("[0-9]{1,3}", limit) or not 1 <= int(limit) <= _MAX_PAGE_SIZE:
            raise web.HTTPBadRequest(reason=f"`limit` must be from 1 to {_MAX_PAGE_SIZE}.")
        if before and not re.fullmatch(NAME_PATTERN, before):
            raise web.HTTPBadRequest(reason="`before` must be an id, such as the last `next`.")

        def list_page() -> dict[str, object]:
            names = self._recordings.list_latest(_KINDS[kind], int(limit) + 1, before)
            items = [_DESCRIBERS[kind](self._recordings, name) for name in names[: int(limit)]]
            return {kind: items, "next": items[-1]["id"] if len(names) > len(items) else None}

        return web.json_response(await asyncio.to_thread(list_page))

    async def _resolve_name(self, request: web.Request) -> str:
        kind = _KINDS[request.match_info["kind"]]
        name = request.match_info["name"]
        if not await asyncio.to_thread(self._recordings.has_recording, kind, name):
            raise web.HTTPNotFound(reason=f"There is no such {kind}. It may have been deleted.")
        return name

    async def _get_item(self, request: web.Request) -> web.Response:
        describe = _DESCRIBERS[request.match_info["kind"]]
        name = await self._resolve_name(request)
        return web.json_response(await asyncio.to_thread(describe, self._recordings, name))

    async def _get_file(self, request: web.Request) -> web.FileResponse:
        suffix = request.match_info["suffix"]
        path = self._recordings.get_path(await self._resolve_name(request), suffix)
        if not path.exists():
            raise web.HTTPNotFound(reason=f"There is no .{suffix} file. Clips need record.video.")
        disposition = "attachment" if "download" in request.query else "inline"
        headers = {"Content-Disposition": f'{disposition}; filename="{path.name}"'}
        return web.FileResponse(path, headers=headers | {"Content-Type": _CONTENT_TYPES[suffix]})

    async def _delete_item(self, request: web.Request) -> web.Response:
        if self._recordings.is_open(name := await self._resolve_name(request)):
            raise web.HTTPConflict(reason="It is still in progress. Delete it when it has ended.")
        try:
            await asyncio.to_thread(self._recordings.delete_recording, name)
        except OSError as error:
            raise FollowcamError(f"Cannot delete it: {error.strerror}. Check the disk.") from None
        return web.json_response({"deleted": name})
