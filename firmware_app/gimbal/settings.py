"""The `gimbal` settings section. It is separate so that `followcam stop` imports no other."""

import math
import re
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field, ValidationInfo, field_validator
from pydantic_core import PydanticKnownError

from firmware_app.camera.settings import escape_credentials, redact_source
from firmware_app.config.section import AngleLimits, LowercaseStr, Section
from firmware_app.gimbal.gpio_header import find_header_port
from firmware_app.gimbal.protocol import Protocol, Traits
from firmware_app.gimbal.registry import DIGITAL, load_protocol_class

_IP_SCHEMES = "udp", "tcp"
_BARE_ADDRESS = re.compile(r"[\w.-]+:\d+|(\d+\.){3}\d+|[\w-]+\.local")


def _check_address(address: str, protocol_class: type[Protocol]) -> None:
    try:
        parts = urlsplit(escape_credentials(address))
        is_socket = parts.scheme in _IP_SCHEMES
        has_port = parts.port or not is_socket or parts.scheme in protocol_class().network_ports
    except ValueError:
        has_port = False
    if not (has_port and parts.hostname):
        raise ValueError("Give a host and a port after the ://, as in 192.168.1.20:1259")


class GimbalSettings(Section):
    """The protocol, port and limits. A field that is None takes the protocol's default."""

    protocol: LowercaseStr
    port: str = Field(default="", validate_default=True)
    baud: int | None = Field(default=None, ge=300, le=4_500_000)
    command_hz: float | None = Field(default=None, ge=3, le=200)
    pan_limits_deg: AngleLimits | None = None
    tilt_limits_deg: AngleLimits | None = None
    endless_pan: bool = False
    moving_base: bool = False
    max_speed_deg_s: float = Field(default=120, ge=1, le=720)
    invert_pan: bool = False
    invert_tilt: bool = False
    options: Any = Field(default={}, validate_default=True)

    @field_validator("protocol")
    @classmethod
    def _validate_protocol(cls, name: str) -> str:
        name = name.replace("_", "-").replace(" ", "-")
        if name != DIGITAL:
            load_protocol_class(name)
        return name

    @field_validator("port")
    @classmethod
    def _validate_port(cls, port: str, info: ValidationInfo) -> str:
        if (name := info.data.get("protocol", DIGITAL)) == DIGITAL:
            return port
        protocol_class = load_protocol_class(name)
        port = port or find_header_port(protocol_class.transport) or protocol_class.default_port
        if not port:
            raise PydanticKnownError("missing")
        scheme, _, location = port.partition("://")
        scheme = scheme.lower()
        if protocol_class.transport == "onvif" and scheme not in ("http", "https", *_IP_SCHEMES):
            raise ValueError("Give the camera's ONVIF address, as in http://192.168.1.20:80")
        if _BARE_ADDRESS.fullmatch(port):
            raise ValueError(
                "The address has no scheme. Put udp:// or tcp:// before it for a network camera, "
                "or socket:// for a serial server"
            )
        if scheme in ("http", "https") and protocol_class.transport != "onvif":
            raise ValueError("Only `protocol: onvif` takes http://. Use udp:// or tcp://")
        if scheme in (*_IP_SCHEMES, "http", "https"):
            _check_address(port := f"{scheme}://{location}", protocol_class)
        return port

    @field_validator("options")
    @classmethod
    def _validate_options(cls, options: Any, info: ValidationInfo) -> Any:
        name = info.data.get("protocol")
        model = Section if name == DIGITAL else name and load_protocol_class(name).Options
        return model.model_validate(options) if model else options

    def build_protocol(self) -> Protocol:
        protocol = load_protocol_class(self.protocol)(self.options)
        protocol.is_networked = self.transport in _IP_SCHEMES
        return protocol

    @property
    def transport(self) -> str:
        scheme = self.port.partition("://")[0]
        return scheme if scheme in _IP_SCHEMES else load_protocol_class(self.protocol).transport

    @property
    def port_name(self) -> str:
        """`port` with any credentials redacted, for display."""
        return redact_source(self.port) if "://" in self.port else self.port

    @property
    def limits_deg(self) -> tuple[tuple[float, float], tuple[float, float]]:
        traits = self.traits
        is_endless = self.endless_pan and traits.drive == "speed"
        pan_limits_deg = (-math.inf, math.inf) if is_endless else traits.pan_limits_deg
        return pan_limits_deg, traits.tilt_limits_deg

    @property
    def traits(self) -> Traits:
        """The protocol's traits, with the user's overrides applied."""
        names = ("baud", "command_hz", "pan_limits_deg", "tilt_limits_deg")
        overrides = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        traits = replace(load_protocol_class(self.protocol).traits, **overrides)
        # A command is about 100 bits, and half of the bandwidth is reserved for queries.
        return replace(traits, command_hz=min(traits.command_hz, traits.baud / 200))
