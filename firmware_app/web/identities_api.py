"""The HTTP routes that list, save, follow and delete identities. Only these see a name."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from firmware_app.errors import FollowcamError
from firmware_app.framing.commands import QueuedCommand, parse_command
from firmware_app.storage.identity_store import IdentityStore
from firmware_app.web.state_hub import StateHub

_EXPORT_TIMEOUT_S = 3.0


class IdentitiesApi:
    """Handlers for /api/identities and /api/ACTION-identity."""

    def __init__(
        self, hub: StateHub, read_body: Callable[[web.Request], Awaitable[dict[str, Any]]]
    ) -> None:
        self._hub = hub
        self._read_body = read_body

    def build_routes(self) -> list[web.RouteDef]:
        path = "/api/{action:save|follow|delete}-identity"
        return [
            web.get("/api/identities", self._list_identities),
            web.post(path, self._post_action),
            web.post(path + "/{name}", self._post_action),
        ]

    @property
    def _store(self) -> IdentityStore:
        assert self._hub.identities
        return self._hub.identities

    async def _list_identities(self, _: web.Request) -> web.Response:
        return web.json_response({"identities": await asyncio.to_thread(self._store.list_names)})

    async def _post_action(self, request: web.Request) -> web.Response:
        fields = await self._read_body(request) | dict(request.match_info)
        action, name = fields.pop("action"), fields.pop("name", None)
        try:
            if action == "follow":
                return await self._follow_identity(name, fields)
            if action == "save":
                await self._save_identity(name)
            else:
                await asyncio.to_thread(self._store.delete_identity, name)
        except OSError as error:
            raise FollowcamError(
                f"Cannot {action} the identity: {error.strerror}. Check the disk."
            ) from None
        return await self._list_identities(request)

    async def _follow_identity(self, name: object, fields: dict[str, Any]) -> web.Response:
        command = parse_command(fields | {"do": "follow-identity"})
        if command.box or command.point:
            raise FollowcamError("Give `follow-identity` a name, and no box or point.")
        identity = await asyncio.to_thread(self._store.load_identity, name)
        number = self._hub.submit_command(QueuedCommand(command, identity=identity))
        return web.json_response({"accepted": command.do, "number": number})

    async def _save_identity(self, name: object) -> None:
        future = asyncio.wrap_future(self._hub.request_identity())
        try:
            identity = await asyncio.wait_for(future, _EXPORT_TIMEOUT_S)
        except asyncio.TimeoutError:
            raise FollowcamError("The frame loop did not respond. Try again.") from None
        if identity is None:
            raise FollowcamError(
                "There is no subject to save. Follow someone first. The preset `paper` saves none."
            )
        await asyncio.to_thread(self._store.save_identity, name, identity)
