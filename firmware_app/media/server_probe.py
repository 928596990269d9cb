"""Detects an RTSP or RTMP server that has stopped responding.

Its kernel still acknowledges our writes until the socket buffers are full, which takes minutes at
a low bitrate. So a second connection sends requests that only the server program can answer.
"""

import contextlib
import ipaddress
import itertools
import socket
import ssl
import threading
from collections.abc import Callable
from urllib.parse import urlsplit

TIMEOUT_S = 4.0
_INTERVAL_S = 3.0
_DEFAULT_PORTS = {"rtsp": 554, "rtsps": 322, "rtmp": 1935, "rtmps": 443}
_RTSP_OPTIONS = b"OPTIONS * RTSP/1.0\r\nCSeq: %d\r\n\r\n"
_RTMP_HANDSHAKE = b"\x03" + bytes(1536)  # C0 and C1


class ServerProbe:
    """Sends RTSP OPTIONS or RTMP handshakes, and calls `on_timeout` from its own thread.

    It never affects the stream's connection.
    """

    def __init__(self, address: str, on_timeout: Callable[[], None]) -> None:
        self._url = urlsplit(address)
        self._on_timeout = on_timeout
        self._closed = threading.Event()
        self._has_replied = False  # a server for one client never replies to a second
        self.is_unresponsive = False
        threading.Thread(target=self._probe_until_closed, name="probe", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _probe_until_closed(self) -> None:
        while not self._closed.is_set():
            try:
                self._probe_server()
            except TimeoutError:
                if not self._has_replied or self._closed.is_set():
                    return
                self.is_unresponsive = True
                self._on_timeout()
            except OSError:  # a refusal or a reset, which the stream detects if it applies to it
                self.is_unresponsive = False
                self._closed.wait(_INTERVAL_S)

    def _probe_server(self) -> None:
        """Returns when it needs a new connection."""
        scheme, host = self._url.scheme, self._url.hostname
        is_rtmp = scheme.startswith("rtmp")
        with contextlib.ExitStack() as stack:
            peer = host, self._url.port or _DEFAULT_PORTS[scheme]
            connection = stack.enter_context(socket.create_connection(peer, TIMEOUT_S))
            if is_rtmp and ipaddress.ip_address(connection.getpeername()[0]).is_global:
                self.close()  # a streaming site may block a client that keeps connecting
                return
            if scheme.endswith("s"):
                context = ssl.create_default_context()
                connection = context.wrap_socket(connection, server_hostname=host)
                stack.enter_context(connection)
            for sequence_number in itertools.count(1):
                connection.sendall(_RTMP_HANDSHAKE if is_rtmp else _RTSP_OPTIONS % sequence_number)
                reply = connection.recv(4096)
                self._has_replied = True
                self.is_unresponsive = False
                if self._closed.wait(_INTERVAL_S) or is_rtmp or not reply:
                    return
