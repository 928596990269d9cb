"""The transport interface, and the errors that all transports use."""

import errno
import json
import termios
from typing import Any, NamedTuple

from firmware_app.errors import FollowcamError

PORT_ERRORS = (OSError, termios.error)  # pyserial's exceptions are OSErrors


class StopHandle(NamedTuple):
    """An open descriptor and the packets with which the watchdog stops the gimbal."""

    descriptor: int
    packets: list[bytes]
    ioctl: int = 0  # the request that sends each packet, or 0 to use write()


class StopProgram(NamedTuple):
    """A module that runs as the watchdog, for a transport with no descriptor to pass."""

    module: str
    stdin_line: str  # the first line of its standard input


class Transport:
    """An open port. Opening raises FollowcamError; later, PORT_ERRORS mean a lost connection."""

    def write(self, packet: bytes) -> None:
        raise NotImplementedError

    def read(self) -> bytes:
        """Returns the bytes received so far, without blocking."""
        raise NotImplementedError

    def flush(self) -> None:
        """Waits until the last packet has been delivered, and raises if it was not."""

    def close(self) -> None:
        raise NotImplementedError

    def get_stop_handle(self, stop: list[bytes]) -> StopHandle | StopProgram | None:
        """Returns what the watchdog needs to send the `stop` packets, or None if it cannot."""
        return None


class RegisterTransport(Transport):
    """Executes the JSON lines of a `RegisterProtocol`, and buffers the replies."""

    _replies = b""

    def write_register(self, key: Any, values: list[int]) -> None:
        raise NotImplementedError

    def read_register(self, key: Any, count: int) -> list[int]:
        """Returns `count` values, or an empty list if the register does not exist."""
        raise NotImplementedError

    def write(self, packet: bytes) -> None:
        for operation, key, argument in map(json.loads, packet.splitlines()):
            if operation == "put":
                self.write_register(key, argument)
            else:
                values = self.read_register(key, argument)
                self._replies += f"{json.dumps([key, values])}\n".encode()

    def read(self) -> bytes:
        replies = self._replies
        self._replies = b""
        return replies


def build_open_error(name: str, error: Exception, group: str, enoent_hint: str) -> FollowcamError:
    """Returns an error with advice for the errno. `group` is the Unix group of the device."""
    busy_advice = "Another program has it. Stop that program, or the running followcam."
    advice = {
        errno.ENOENT: f"It does not exist. {enoent_hint}",
        errno.EACCES: f"Permission denied. Run `sudo usermod -aG {group} $USER` and log in again.",
        errno.EBUSY: busy_advice,
        errno.EAGAIN: busy_advice,
    }.get(getattr(error, "errno", 0), f"{error}. Check gimbal.port.")
    return FollowcamError(f"Cannot open gimbal.port {name}. {advice}")
