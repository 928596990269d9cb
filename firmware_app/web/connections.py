"""Connection limits. The oldest is evicted, so that a new command can always connect."""

import asyncio
import socket
from collections.abc import Callable
from typing import cast

# Separate pools, so that unauthenticated connections cannot evict an operator's.
MAX_UNAUTHENTICATED = 96
MAX_AUTHENTICATED = 64
_ACCEPT_BATCH_SIZE = 2  # small, so that a request is read before its connection is evicted
_Pool = dict[asyncio.Transport, None]  # oldest first


def _add_to_pool(pool: _Pool, transport: asyncio.Transport, max_size: int) -> None:
    """Add `transport`. Above `max_size`, drop closed transports, and then abort the oldest."""
    pool[transport] = None
    if len(pool) > max_size:
        for closed in [each for each in pool if each.get_extra_info("socket").fileno() < 0]:
            del pool[closed]
    if len(pool) > max_size:
        oldest = next(iter(pool))
        del pool[oldest]
        oldest.abort()


class ConnectionLimiter:
    """Bounded pools of open connections. Use it only on the server's event loop."""

    def __init__(self) -> None:
        self._unauthenticated: _Pool = {}
        self._authenticated: _Pool = {}

    async def create_server(
        self, make_handler: Callable[[], asyncio.Protocol], host: str, port: int
    ) -> asyncio.Server:
        """Listen on `host`:`port`, adding each new connection to the unauthenticated pool."""
        unauthenticated = self._unauthenticated

        class AcceptProtocol(asyncio.Protocol):
            def connection_made(self, transport: asyncio.BaseTransport) -> None:
                _add_to_pool(
                    unauthenticated, cast(asyncio.Transport, transport), MAX_UNAUTHENTICATED
                )
                transport.set_protocol(handler := make_handler())
                handler.connection_made(transport)

        loop = asyncio.get_running_loop()
        server = await loop.create_server(AcceptProtocol, host, port, backlog=_ACCEPT_BATCH_SIZE)
        # asyncio also passes `backlog` to listen(). Raise that: its queue uses no descriptors.
        for listener in server.sockets:
            with listener.dup() as duplicate:
                duplicate.listen(socket.SOMAXCONN)
        return server

    def mark_authenticated(self, transport: asyncio.Transport | None) -> None:
        """Make `transport`, which has just presented the token, the newest authenticated one."""
        if transport:
            self.remove_transport(transport)
            _add_to_pool(self._authenticated, transport, MAX_AUTHENTICATED)

    def remove_transport(self, transport: asyncio.Transport | None) -> None:
        """Exempt `transport` from eviction. Streams have their own limits and close themselves."""
        if transport:
            self._unauthenticated.pop(transport, None)
            self._authenticated.pop(transport, None)
