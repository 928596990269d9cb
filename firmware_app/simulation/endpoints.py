"""The device's end of each kind of transport."""

import contextlib
import os
import socket
import tty
from typing import Any, Protocol


class Endpoint(Protocol):
    """A non-blocking byte transport. `receive` raises BlockingIOError if there is no data."""

    port: str  # for gimbal.port

    def fileno(self) -> int: ...
    def receive(self) -> bytes: ...
    def send(self, data: bytes) -> None: ...
    def close(self) -> None: ...


class PtyEndpoint:
    """A pseudo-terminal, as a serial port."""

    def __init__(self) -> None:
        self._device_end, self.host_end = os.openpty()
        tty.setraw(self.host_end)
        os.set_blocking(self._device_end, False)
        self.port = os.ttyname(self.host_end)

    def fileno(self) -> int:
        return self._device_end

    def receive(self) -> bytes:
        return os.read(self._device_end, 4096)

    def send(self, data: bytes) -> None:
        os.write(self._device_end, data)

    def close(self) -> None:
        os.close(self._device_end)
        os.close(self.host_end)


class UdpEndpoint:
    """A UDP socket on loopback that replies to the latest sender."""

    def __init__(self, host: str = "127.0.0.1") -> None:
        self._socket = socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.bind((host, 0))
        self.reply_socket = self._socket  # some cameras reply from another port
        self.port = f"udp://{host}:{self._socket.getsockname()[1]}"
        self.reply_port: int | None = None  # some Sony cameras reply to a fixed port
        self._peer: Any = None

    def fileno(self) -> int:
        return self._socket.fileno()

    def receive(self) -> bytes:
        data, self._peer = self._socket.recvfrom(1500)
        return data

    def send(self, data: bytes) -> None:
        self.reply_socket.sendto(data, (self._peer[0], self.reply_port or self._peer[1]))

    def close(self) -> None:
        self._socket.close()


class TcpEndpoint:
    """A TCP server on loopback. A new connection replaces the previous one."""

    def __init__(self) -> None:
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setblocking(False)
        self.port = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self._peer: socket.socket | None = None

    def fileno(self) -> int:
        return (self._peer or self._listener).fileno()

    def receive(self) -> bytes:
        with contextlib.suppress(BlockingIOError):
            peer = self._listener.accept()[0]
            self.disconnect_peer()
            peer.setblocking(False)
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._peer = peer
        with contextlib.suppress(ConnectionError):
            if self._peer and (data := self._peer.recv(4096)):
                return data
        self.disconnect_peer()
        raise BlockingIOError

    def send(self, data: bytes) -> None:
        with contextlib.suppress(ConnectionError):
            if self._peer:
                self._peer.send(data)

    def disconnect_peer(self) -> None:
        peer = self._peer
        self._peer = None
        if peer:
            peer.close()

    def close(self) -> None:
        self.disconnect_peer()
        self._listener.close()
