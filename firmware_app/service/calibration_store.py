"""Saves a calibration, and checks that a stored one matches the hardware."""

import json
import logging
from pathlib import Path

from firmware_app.camera.settings import redact_source
from firmware_app.errors import FollowcamError
from firmware_app.estimation.calibration.result import Calibration
from firmware_app.service.disk_writer import DeferredWrite
from firmware_app.settings import Settings
from firmware_app.storage.state import StoredFile

log = logging.getLogger(__name__)
_ADDRESS_KEYS = ("camera.source", "gimbal.port")  # these change when the same device is replugged
_ADVICE = "Following cautiously; run `followcam calibrate`."


def describe_hardware(settings: Settings, size_px: tuple[int, int]) -> dict[str, str]:
    """The settings on which a calibration depends. The keys are stored in calibration.json."""
    camera = settings.camera
    gimbal = settings.motors
    assert gimbal is not None
    options = gimbal.options.model_dump(exclude_defaults=True)
    return {
        "camera.source": redact_source(camera.source),
        "picture size": "{}x{}".format(*size_px),
        **{
            f"camera.{key}": json.dumps(getattr(camera, key))
            for key in ("rotate", "mirror", "flip")
        },
        "camera.hfov_deg": f"{camera.hfov_deg:g}",
        "gimbal.protocol": gimbal.protocol,
        "gimbal.port": gimbal.port_name,
        "gimbal.options": json.dumps(options, sort_keys=True, default=str),
    }


def save_calibration(path: Path, calibration: Calibration, hardware: dict[str, str]) -> None:
    try:
        StoredFile(path, Calibration).write(calibration.model_copy(update={"hardware": hardware}))
    except OSError as error:
        raise FollowcamError(
            f"Cannot save {path}: {error.strerror}. Check state_dir and its disk."
        ) from None


def load_calibration(path: Path, hardware: dict[str, str]) -> Calibration | None:
    """Return None if `path` is absent. Raise if it is unreadable or does not match `hardware`."""
    try:
        calibration = StoredFile(path, Calibration).read()
    except FollowcamError as error:
        raise FollowcamError(f"{error} {_ADVICE}") from None
    return calibration and _check_hardware(calibration, hardware)


def _check_hardware(calibration: Calibration, hardware: dict[str, str]) -> Calibration:
    changes = {
        # A stored address is not shown, since an old file may hold part of a password.
        key: f"another {key}" if key in _ADDRESS_KEYS else f"{key} {old}, not {hardware.get(key)}"
        for key, old in calibration.hardware.items()
        if hardware.get(key) != old
    }
    if set(changes).difference(_ADDRESS_KEYS):
        raise FollowcamError(
            f"The calibration was made with {'; '.join(changes.values())}. {_ADVICE}"
        )
    if changes:
        log.warning(
            "Using a calibration made with %s. Calibrate again if it is a different device.",
            "; ".join(changes.values()),
        )
    return calibration


class CalibrationStore:
    """Loads and saves the daemon's calibration, and reports errors as faults, not exceptions."""

    def __init__(self, settings: Settings, writer: DeferredWrite[Calibration]) -> None:
        self._settings = settings
        self._writer = writer
        self._current: Calibration | None = None
        self._load_fault: str | None = None

    @property
    def fault(self) -> str | None:
        return self._load_fault or self.save_fault

    @property
    def save_fault(self) -> str | None:
        return self._writer.fault

    def is_saved(self, calibration: Calibration) -> bool:
        return calibration is self._current and self._writer.unsaved is None

    def load(self, size_px: tuple[int, int]) -> Calibration | None:
        """Return the latest calibration, saved or not, if it matches frames of `size_px`."""
        self._current = None
        self._load_fault = None
        if not self._settings.motors:
            return None
        hardware = describe_hardware(self._settings, size_px)
        try:
            if unsaved := self._writer.unsaved:
                self._current = _check_hardware(unsaved, hardware)
            else:
                self._current = load_calibration(self._writer.file.path, hardware)
        except FollowcamError as error:
            self._load_fault = str(error)
        return self._current

    def save(self, calibration: Calibration, size_px: tuple[int, int]) -> None:
        """Log a new calibration, and queue it for saving."""
        for line in describe_calibration(calibration):
            log.info("%s", line)
        hardware = describe_hardware(self._settings, size_px)
        self._writer.submit(calibration.model_copy(update={"hardware": hardware}))
        self._current = calibration
        self._load_fault = None


def describe_calibration(calibration: Calibration) -> list[str]:
    """One line for each axis, and one for the lens if it has barrel distortion."""
    mounting = calibration.mounting
    lines = []
    for index, (name, axis) in enumerate(zip(("pan", "tilt"), calibration.axes, strict=True)):
        model = axis.model
        if not axis.explained_variance:
            lines.append(f"{name}: not measured, since its limits leave no travel")
            continue
        directions = (("left", "right"), ("down", "up"))[index ^ mounting.swapped]
        scale = (
            f"{model.speeds_deg_s[0]:.2f} to {model.max_speed_deg_s:.0f} deg/s over codes "
            f"{model.codes[0]} to {model.codes[-1]}"
            if model.codes
            else f"{model.gain:.2f} deg per commanded degree, "
            f"dead band {model.dead_band_deg:.2f} deg"
        )
        lines.append(
            f"{name}: positive looks {directions[mounting.signs[index] > 0]}; "
            f"{scale} (+/-{axis.relative_speed_std:.0%}); delay {model.delay_s * 1e3:.0f} "
            f"+/-{axis.delay_std_s * 1e3:.0f} ms, lag {model.lag_s * 1e3:.0f} ms, acceleration "
            f"{model.acceleration_deg_s2:.0f} deg/s2, backlash {model.backlash_deg:.2f} deg; "
            f"explains {axis.explained_variance:.1%} of the movement"
        )
    if calibration.barrel:
        lines.append(f"lens: barrel distortion {calibration.barrel:.2f}, where 1 is a fisheye")
    return lines
