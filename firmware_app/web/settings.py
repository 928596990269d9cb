"""The `web`, `mqtt` and `visits` sections of the settings."""

import re
from typing import Annotated

from pydantic import Field, field_validator

from firmware_app.config.section import SafeName, Section

Port = Annotated[int, Field(ge=1, le=65535)]


class WebSettings(Section):
    """The HTTP server's address and token. With no token, a generated one is used."""

    enabled: bool = True
    host: str = Field(default="127.0.0.1", min_length=1)
    port: Port = 8470
    token: str | None = Field(default=None, pattern=r"^[ -~]+$")


class MqttSettings(Section):
    """The MQTT broker, and this camera's name in its topics."""

    host: str = Field(default="localhost", min_length=1)
    port: Port = 1883
    name: SafeName = "camera"
    username: str | None = None
    password: str | None = None
    tls: bool = False
    home_assistant: bool = True
    snapshot_every_s: float | None = Field(default=None, ge=0.5, le=86400)


class VisitSettings(Section):
    """Where visit events are posted."""

    webhook: str | None = Field(default=None, repr=False)

    @field_validator("webhook")
    @classmethod
    def _validate_url(cls, url: str) -> str:
        if not re.fullmatch(r"https?://[^/\s]\S*", url, re.IGNORECASE):
            raise ValueError("Give a URL that begins with http:// or https://")
        return url
