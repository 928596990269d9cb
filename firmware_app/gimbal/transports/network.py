"""The UDP transport, with one packet per datagram, and the TCP transport."""

import contextlib
import socket
from urllib.parse import urlsplit

from firmware_app.errors import FollowcamError
from firmware_app.gimbal.protocol import Protocol
from firmware_app.gimbal.transports.base import StopHandle, Transport

_CONNECT_TIMEOUT_S = 2.0
_ACK_TIMEOUT_MS = 1000
_MAX_DATAGRAMS_PER_READ = 64


class _SocketTransport(Transport):
    def __init__(self, address: str, protocol: Protocol) -> None:
        parts = urlsplit(address)
        try:
            port = parts.port or protocol.network_ports[parts.scheme]
            self._socket = self._open_socket(parts.hostname or "", port, protocol)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or "it does not answer"
            raise FollowcamError(
                f"Cannot reach the head at {parts.scheme}://{parts.hostname}:{port}: {cause}. "
                "Check its power and address, and that network control is on in its menu."
            ) from None
        self._socket.setblocking(False)

    def _open_socket(self, host: str, port: int, protocol: Protocol) -> socket.socket:
        raise NotImplementedError

    def close(self) -> None:
        self._socket.close()

    def get_stop_handle(self, stop: list[bytes]) -> StopHandle:
        return StopHandle(self._socket.fileno(), stop)


class UdpTransport(_SocketTransport):
    """Ignores ECONNREFUSED, which concerns an earlier datagram. The session's timeout applies."""

    def _open_socket(self, host: str, port: int, protocol: Protocol) -> socket.socket:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
        family, *_, peer = min(addresses, key=lambda entry: entry[0])  # prefer IPv4
        with contextlib.ExitStack() as stack:
            route, sock, listener = (
                stack.enter_context(socket.socket(family, socket.SOCK_DGRAM)) for _ in range(3)
            )
            route.connect(peer)
            local_host, _, *scope = route.getsockname()
            local = local_host, protocol.get_reply_port(port), *scope
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # for a second camera
            if local[1] and local != peer:
                with contextlib.suppress(OSError):  # most also reply to the source port
                    sock.bind(local)
            sock.connect(peer)
            # A connected socket, which the watchdog needs, receives from one port only.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(sock.getsockname())
            listener.setblocking(False)
            route.close()
            stack.pop_all()
        self._listener = listener
        self._remote_host = peer[0]
        return sock

    def close(self) -> None:
        super().close()
        self._listener.close()

    def write(self, packet: bytes) -> None:
        # Clears any pending error, which would otherwise fail this send.
        self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        with contextlib.suppress(ConnectionRefusedError, BlockingIOError):
            self._socket.send(packet)

    def read(self) -> bytes:
        data = b""
        for receiver in (self._socket, self._listener):
            with contextlib.suppress(ConnectionRefusedError, BlockingIOError):
                for _ in range(_MAX_DATAGRAMS_PER_READ):
                    datagram, source = receiver.recvfrom(1500)
                    data += datagram if source[0] == self._remote_host else b""
        return data


class TcpTransport(_SocketTransport):
    """A TCP connection without Nagle's algorithm, which fails if data is not acknowledged."""

    def _open_socket(self, host: str, port: int, protocol: Protocol) -> socket.socket:
        sock = socket.create_connection((host, port), _CONNECT_TIMEOUT_S)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Otherwise stale moves would be delivered when the network recovers.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _ACK_TIMEOUT_MS)
        return sock

    def write(self, packet: bytes) -> None:
        self._socket.sendall(packet)

    def read(self) -> bytes:
        with contextlib.suppress(BlockingIOError):
            if not (data := self._socket.recv(4096)):
                raise ConnectionResetError
            return data
        return b""
