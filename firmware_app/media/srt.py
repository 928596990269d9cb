"""A file-like SRT connection through libsrt, since PyAV's wheels are built without SRT."""

import ctypes
import ctypes.util
import socket
import struct
from functools import cache
from typing import Any
from urllib.parse import parse_qsl, urlsplit

# Socket options from srt.h.
_SRTO_SNDTIMEO = 13
_SRTO_LATENCY = 23
_SRTO_PASSPHRASE = 26
_SRTO_STREAMID = 46
_MESSAGE_BYTES = 7 * 188  # MPEG-TS packets
_SEND_TIMEOUT_MS = 3000


@cache
def _load_library() -> Any:
    found = filter(None, map(ctypes.util.find_library, ("srt-gnutls", "srt-openssl", "srt")))
    if (name := next(found, None)) is None:
        raise OSError(0, "libsrt is missing. Run `sudo apt install srt-tools`")
    srt = ctypes.CDLL(name)
    srt.srt_getlasterror_str.restype = ctypes.c_char_p
    srt.srt_startup()
    return srt


class SrtCaller:
    """Connects in caller mode. The URL takes `streamid`, `passphrase` and `latency` (in us)."""

    def __init__(self, address: str) -> None:
        url = urlsplit(address, allow_fragments=False)  # a stream id may begin with #!
        query = dict(parse_qsl(url.query.replace("+", "%2B")))
        host, port = socket.getaddrinfo(url.hostname, url.port, socket.AF_INET)[0][4][:2]
        options = {
            _SRTO_STREAMID: query.get("streamid", "").encode(),
            _SRTO_PASSPHRASE: query.get("passphrase", "").encode(),
            _SRTO_LATENCY: struct.pack("i", int(query.get("latency", 120_000)) // 1000),
            _SRTO_SNDTIMEO: struct.pack("i", _SEND_TIMEOUT_MS),
        }
        peer = struct.pack("H", socket.AF_INET) + struct.pack("!H", port)
        peer += socket.inet_aton(str(host)) + bytes(8)
        self._socket = _load_library().srt_create_socket()
        try:
            for option, value in options.items():
                self._call_function("setsockflag", option, value, len(value))
            self._call_function("connect", peer, len(peer))
        except OSError:
            self.close()
            raise

    def _call_function(self, name: str, *arguments: object) -> None:
        if getattr(_load_library(), f"srt_{name}")(self._socket, *arguments) < 0:
            raise OSError(0, _load_library().srt_getlasterror_str().decode())

    def write(self, data: bytes) -> int:
        for start in range(0, len(data), _MESSAGE_BYTES):
            message = data[start : start + _MESSAGE_BYTES]
            self._call_function("send", message, len(message))
        return len(data)

    def close(self) -> None:
        _load_library().srt_close(self._socket)
