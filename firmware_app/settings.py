"""The root settings model, and how it is loaded. config/followcam.yaml documents each key."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from platformdirs import user_state_path
from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator

from firmware_app.camera.settings import CameraSettings, classify_source
from firmware_app.config.reader import ConfigFile
from firmware_app.config.section import CaseInsensitive, LowercaseStr, SafeName, Section
from firmware_app.control.settings import LossSettings
from firmware_app.errors import FollowcamError
from firmware_app.framing.profiles import apply_profile
from firmware_app.framing.settings import FramingSettings, TargetSettings
from firmware_app.framing.zone_map import Presets, Zones
from firmware_app.gimbal.registry import DIGITAL
from firmware_app.gimbal.settings import GimbalSettings
from firmware_app.media.settings import CAMERA_AUDIO, OutputSettings, RecordSettings
from firmware_app.web.settings import MqttSettings, VisitSettings, WebSettings


class TrackerSettings(Section):
    """The `tracker` section."""

    preset: LowercaseStr = "default"

    @field_validator("preset")
    @classmethod
    def _validate_preset(cls, name: str) -> str:
        from firmware_app.tracking.presets import find_preset  # slow to import

        find_preset(name)
        return name


class DetectorSettings(Section):
    """The `detector` section. None selects a default that suits the machine."""

    enabled: bool = True
    model: SafeName = "yolov4-tiny"
    runtime: Annotated[Literal["onnx", "tflite"], CaseInsensitive] | None = None
    precision: Annotated[Literal["int8", "float"], CaseInsensitive] | None = None
    threads: int | None = Field(default=None, ge=1, le=64)


def _get_default_state_dir() -> Path:
    return Path(os.environ.get("STATE_DIRECTORY") or user_state_path("followcam"))


class Settings(Section):
    """The whole settings file, on top of its profile's defaults."""

    profile: Annotated[Literal["presenter", "visitor", "robot"], CaseInsensitive] | None = None
    camera: CameraSettings = Field(default_factory=CameraSettings)
    target: TargetSettings = Field(default_factory=TargetSettings)
    framing: FramingSettings = Field(default_factory=FramingSettings)
    loss: LossSettings = Field(default_factory=LossSettings)
    presets: Presets = Field(default={})
    zones: Zones = Field(default={})
    gimbal: GimbalSettings | None = None
    output: OutputSettings = Field(default_factory=OutputSettings)
    tracker: TrackerSettings = Field(default_factory=TrackerSettings)
    detector: DetectorSettings = Field(default_factory=DetectorSettings)
    web: WebSettings = Field(default_factory=WebSettings)
    mqtt: MqttSettings | None = None
    record: RecordSettings = Field(default_factory=RecordSettings)
    visits: VisitSettings = Field(default_factory=VisitSettings)
    state_dir: Path = Field(default_factory=_get_default_state_dir)

    @property
    def motors(self) -> GimbalSettings | None:
        """The gimbal's settings, or None if it is absent or digital."""
        return self.gimbal if self.gimbal and self.gimbal.protocol != DIGITAL else None

    @property
    def is_cropping(self) -> bool:
        """Whether the output is a crop of the camera image."""
        is_digital = self.gimbal is not None and self.motors is None
        return bool(is_digital or self.output.size or (self.motors and self.output.margin))

    @property
    def effective_camera(self) -> CameraSettings:
        """The camera settings, with a default of full HD if the video is meant for viewers."""
        has_viewers = (
            self.is_cropping or self.output.publish or self.profile in ("presenter", "visitor")
        )
        if not has_viewers or {"width", "height"} & self.camera.model_fields_set:
            return self.camera
        # Other sources keep their sensor's aspect ratio.
        height = 1080 if classify_source(self.camera.source) == "device" else None
        return self.camera.model_copy(update={"width": 1920, "height": height})

    @field_validator("output")
    @classmethod
    def _validate_audio_source(cls, output: OutputSettings, info: ValidationInfo) -> OutputSettings:
        camera = info.data.get("camera")
        if (
            output.audio == CAMERA_AUDIO
            and camera
            and classify_source(camera.source) not in ("url", "file")
        ):
            raise ValueError(
                "audio: camera needs a stream or a file as camera.source. Set audio to the "
                "camera's ALSA device, such as hw:1; `arecord -l` lists them"
            )
        return output

    @model_validator(mode="before")
    @classmethod
    def _apply_profile(cls, values: Any) -> Any:
        return apply_profile(values) if isinstance(values, dict) else values

    @field_validator("state_dir")
    @classmethod
    def _resolve_state_dir(cls, path: Path, info: ValidationInfo) -> Path:
        return Path(info.context or "") / path.expanduser()


def load_settings(path: Path, changes: dict[str, Any] | None = None) -> Settings:
    """Read and validate the YAML file at `path`, with `changes` applied on top."""
    file = ConfigFile(path)
    file.check_syntax(file.values)
    file.values = apply_changes(file.values, changes or {})
    return file.read(Settings)


def apply_changes(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return `values` updated by `changes`, whose keys are dotted names such as framing.shot."""
    for name, value in changes.items():
        section, _, key = name.partition(".")
        values = values | {section: values.get(section, {}) | {key: value} if key else value}
    return values


def override_settings(settings: Settings, **sections: dict[str, Any]) -> Settings:
    """Return `settings` with validated command-line overrides. Values of None are ignored."""
    values = {}
    for name, overrides in sections.items():
        section = getattr(settings, name)
        values[name] = section.model_dump(by_alias=True, exclude_unset=True) if section else {}
        values[name] |= {key: value for key, value in overrides.items() if value is not None}
    try:
        validated = Settings.model_validate(values)
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = first_error["msg"].removeprefix("Value error, ")
        raise FollowcamError(
            f"{first_error['input']!r} is invalid as the {first_error['loc'][1]}. {cause}."
        ) from None
    return settings.model_copy(update={name: getattr(validated, name) for name in sections})
