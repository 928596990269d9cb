"""The `target` and `framing` sections, and a zone."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    ValidationError,
    ValidationInfo,
    WrapValidator,
    model_validator,
)

from firmware_app.config.section import (
    AngleLimits,
    CaseInsensitive,
    CommaSeparated,
    NormalizedKey,
    Section,
)

Numbers = tuple[float, float, float, float]


def _check_area(box: Numbers) -> Numbers:
    if min(box[2:]) <= 0:
        raise ValueError("Give x, y, width and height, with the width and height above 0")
    return box


def _check_fractions(box: Numbers) -> Numbers:
    if min(box) < 0 or max(box) > 1:
        raise ValueError("Give it in fractions of the image, as in [0.25, 0, 0.5, 1]")
    return box


def _validate_timeout(value: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("Give seconds, or never") from None


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    """A relative path is relative to the settings file's directory, which is the context."""
    return Path(info.context or "", os.path.expanduser(path))


BoxNumbers = Annotated[Numbers, CommaSeparated, AfterValidator(_check_area)]


class TargetSettings(Section):
    """Which subject to acquire, and when to replace it."""

    classes: Annotated[tuple[str, ...], CommaSeparated] = Field(default=(), alias="class")
    box: BoxNumbers | None = None
    identity: Annotated[Path, AfterValidator(_resolve_path)] | None = None
    choose: Annotated[Literal["auto", "largest", "central", "surest"], CaseInsensitive] = "auto"
    zone: Annotated[BoxNumbers, AfterValidator(_check_fractions)] | None = None
    moving_only: bool = False
    parked_s: float = Field(default=15, gt=0)
    give_up_s: (
        Annotated[
            NonNegativeFloat | Literal["never"], WrapValidator(_validate_timeout), CaseInsensitive
        ]
        | None
    ) = None
    return_s: float = Field(default=20, ge=0, le=600)
    look_every_s: float | None = Field(default=None, ge=0.1)


class FramingSettings(Section):
    """The shot's composition, and how tightly it follows. Sizes are fractions of the view."""

    shot: Annotated[Literal["auto", "full", "waist", "close"], CaseInsensitive] = "auto"
    group: bool = False
    x: float = Field(default=0.5, ge=0.05, le=0.95)
    y: float = Field(default=0.5, ge=0.05, le=0.95)
    dead_zone: float | None = Field(default=None, ge=0, le=0.45)
    tightness: float = Field(default=0.7, ge=0, le=1)
    head_room: float | None = Field(default=None, ge=0, le=0.4)
    lead_room: float = Field(default=0.0, ge=0, le=0.3)
    size: float | None = Field(default=None, ge=0.05, le=0.9)

    @property
    def sets_size(self) -> bool:
        return self.size is not None or self.shot != "auto"


class Zone(Section):
    """A range of poses that allows or forbids acquisition, or that activates a preset."""

    kind: Annotated[Literal["take", "never", "fixed"], CaseInsensitive]
    pan_deg: AngleLimits = (-720, 720)
    tilt_deg: AngleLimits = (-720, 720)
    preset: NormalizedKey | None = None

    @model_validator(mode="after")
    def _check_preset(self) -> "Zone":
        if (self.kind == "fixed") != (self.preset is not None):
            raise ValueError("Give a `preset` with the kind `fixed`, and with no other")
        return self
