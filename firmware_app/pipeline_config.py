"""A pipeline's configuration, and the factories of its actuator and shot planner."""

from functools import partial
from typing import NamedTuple

from firmware_app.association.identity import Identity
from firmware_app.camera.raw_image import compute_tracking_size
from firmware_app.control.actuator import Actuator
from firmware_app.control.crop import CropController
from firmware_app.control.digital import DigitalActuator
from firmware_app.control.motors import MotorActuator
from firmware_app.control.settings import Preset
from firmware_app.estimation.calibration.result import Calibration
from firmware_app.estimation.gimbal_estimator import GimbalEstimator
from firmware_app.estimation.lens import Lens
from firmware_app.estimation.persistent_state import PersistentState
from firmware_app.framing.shot_planner import ShotPlanner
from firmware_app.framing.zone_map import PresetsAndZones, ZoneMap
from firmware_app.geometry import Box, ImageTransform
from firmware_app.gimbal.settings import GimbalSettings
from firmware_app.settings import Settings
from firmware_app.tracking.validation import MIN_SIDE_PX

# Gimbal settings whose change leaves the estimator's state valid.
_NON_HARDWARE_KEYS = {"pan_limits_deg", "tilt_limits_deg", "max_speed_deg_s", "command_hz"}


class PipelineConfig(NamedTuple):
    """All that a pipeline is constructed from, so that a run log can reproduce it."""

    settings: Settings
    size_px: tuple[int, int]  # of the source
    labels: tuple[str, ...] = ()  # the detector's classes; empty with no detector
    calibration: Calibration | None = None
    is_paused: bool = False
    presets_and_zones: PresetsAndZones = PresetsAndZones()  # that an operator has saved
    persistent_state: PersistentState = PersistentState()
    reduction: int = 1  # source pixels per pixel of the tracked frame
    paused_view: Preset | None = None  # the digital head's crop, saved before a restart
    # Personal data, which a run log omits:
    identity: Identity | None = None  # the content of target.identity
    remembered: Identity | None = None  # the operator's earlier selection, which takes precedence

    @property
    def output_px(self) -> tuple[int, int]:
        return self.settings.output.compute_size(self.size_px, self.settings.is_cropping)

    @property
    def tracked_px(self) -> tuple[int, int]:
        return compute_tracking_size(self.size_px, self.reduction)

    def to_source_box(self, box: Box | None) -> Box | None:
        return box and ImageTransform(scale=self.reduction).transform_box(box)

    def to_frame_box(self, box: Box) -> Box:
        reduced = ImageTransform(scale=1 / self.reduction).transform_box(box)
        return reduced._replace(w=max(reduced.w, MIN_SIDE_PX), h=max(reduced.h, MIN_SIDE_PX))

    @property
    def hardware(self) -> tuple[object, ...]:
        """What must be equal for the estimator's state to remain valid after a reload."""
        gimbal = self.settings.gimbal
        device = gimbal and gimbal.model_dump(exclude=_NON_HARDWARE_KEYS)
        calibration = self.calibration and self.calibration.model_dump(exclude={"hardware"})
        return device, self.settings.camera, self.size_px, calibration


def create_lens(settings: Settings, size_px: tuple[int, int], barrel: float = 0.0) -> Lens:
    """`hfov_deg` is the sensor's, so it spans the height of an image rotated by 90 degrees."""
    span_px = size_px[settings.camera.rotate in (90, 270)]
    focal_px = Lens.from_hfov(span_px, 1, settings.camera.hfov_deg, barrel).focal_px
    return Lens(*size_px, focal_px, barrel)


def create_zone_map(settings: Settings, saved: PresetsAndZones) -> ZoneMap:
    configured = PresetsAndZones(presets=settings.presets, zones=settings.zones)
    return ZoneMap(configured, saved, settings.loss)


def create_planner(config: PipelineConfig, actuator: Actuator) -> ShotPlanner:
    zone_map = create_zone_map(config.settings, config.presets_and_zones)
    return ShotPlanner(config.settings.framing, zone_map, actuator)


def create_digital_actuator(
    config: PipelineConfig, previous: Actuator | None = None
) -> DigitalActuator:
    """It continues from the crop of `previous`, or else from a saved paused view."""
    lens = create_lens(config.settings, config.tracked_px)
    actuator = DigitalActuator(lens, _create_crop(config), config.settings.loss, config.is_paused)
    if previous and previous.crop:
        actuator.continue_from(previous.crop.box)
    elif config.is_paused and config.paused_view:
        actuator.restore_view(config.paused_view)
    return actuator


def create_actuator(
    config: PipelineConfig, previous_config: PipelineConfig, previous: Actuator | None
) -> Actuator:
    """After a reload, it inherits the state of `previous` that is still valid under `config`."""
    settings = config.settings
    actuator: Actuator
    if settings.motors:
        has_same_hardware = previous_config.hardware == config.hardware
        is_same = isinstance(previous, MotorActuator) and has_same_hardware
        actuator = _create_motor_actuator(config, settings.motors, previous if is_same else None)
    elif settings.gimbal:
        is_same = isinstance(previous, DigitalActuator)
        has_same_size = previous_config.size_px == config.size_px
        actuator = create_digital_actuator(config, previous if has_same_size else None)
    else:
        crop = _create_crop(config) if settings.is_cropping else None
        lens = create_lens(settings, config.tracked_px)
        return Actuator(lens, crop, settings.loss, is_paused=False)
    if previous and is_same and config.is_paused:
        actuator.modes.manual_goal = previous.modes.manual_goal
    return actuator


def _create_crop(config: PipelineConfig) -> CropController:
    settings = config.settings
    max_enlargement = settings.output.max_enlargement * config.reduction
    output = settings.output.model_copy(
        update={"size": config.output_px, "max_enlargement": max_enlargement}
    )
    margin = output.margin if settings.motors else 0
    return CropController(config.tracked_px, output, settings.framing.tightness, margin)


def _create_motor_actuator(
    config: PipelineConfig, gimbal: GimbalSettings, previous: Actuator | None
) -> MotorActuator:
    settings = config.settings
    create_estimator = partial(_create_estimator, config, gimbal)
    if isinstance(previous, MotorActuator):
        estimator, safety = previous.estimator, previous.safety
    else:
        estimator, safety = create_estimator(config.calibration, config.persistent_state), None
    return MotorActuator(
        gimbal,
        estimator,
        safety,
        create_estimator,
        _create_crop(config) if settings.is_cropping else None,
        settings.loss,
        config.is_paused,
        settings.framing.tightness,
        settings.framing.sets_size,
    )


def _create_estimator(
    config: PipelineConfig,
    gimbal: GimbalSettings,
    calibration: Calibration | None,
    persistent_state: PersistentState,
) -> GimbalEstimator:
    settings = config.settings
    lens = create_lens(settings, config.tracked_px, calibration.barrel if calibration else 0.0)
    # Stored with the keyframes, which are valid only while it stays the same.
    camera = settings.camera.model_dump_json(include={"hfov_deg", "rotate", "mirror", "flip"})
    camera += " on a moving base" * gimbal.moving_base
    return GimbalEstimator(gimbal, lens, camera, calibration, persistent_state)
