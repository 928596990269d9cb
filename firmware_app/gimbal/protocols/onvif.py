"""ONVIF PTZ.

The position is not queried: it has no unit, and moves would have to wait for the query.
"""

import json

from pydantic import Field

from firmware_app.config.section import Section
from firmware_app.gimbal.protocol import Command, Protocol, Traits, require_valid

_TOP_CODE = 100
_ZOOM_SPEED = 0.5


class Onvif(Protocol):
    """Encodes pan, tilt and zoom speeds from -1 to 1 as a JSON line for `OnvifTransport`."""

    traits = Traits("speed", 1_000_000, 15, top_codes=(_TOP_CODE,) * 2, zooms=True, reports=False)
    transport = "onvif"
    header = b"["

    class Options(Section):
        username: str | None = Field(default=None, exclude=True, repr=False)
        password: str | None = Field(default=None, exclude=True, repr=False)

    def move(self, command: Command) -> bytes:
        speeds = [code / _TOP_CODE for code in self.clamp_speed_codes(command)]
        return f"{json.dumps([*speeds, command.zoom * _ZOOM_SPEED])}\n".encode()

    def encode_idle(self) -> bytes:
        """Requests only a connectivity check, since the vendor's app may be moving the camera."""
        return b"[]\n"

    def reply_length(self, start: bytes) -> int:
        return start.find(b"\n") + 1 or len(start) + 1

    def read(self, reply: bytes) -> None:
        errors = json.loads(reply)
        require_valid(all(isinstance(error, str) for error in errors))
        self.complaint = errors[0] if errors else None
