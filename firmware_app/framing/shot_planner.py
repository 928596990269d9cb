"""Plans each frame's setpoint: a shot, a fixed zone's preset or the idle preset."""

import math

from firmware_app.association.target_tracker import State
from firmware_app.control.actuator import Actuator
from firmware_app.control.modes import Setpoint
from firmware_app.control.settings import Preset
from firmware_app.framing.composer import ShotComposer
from firmware_app.framing.results import TrackedObjects
from firmware_app.framing.settings import FramingSettings
from firmware_app.framing.zone_map import ZoneMap
from firmware_app.geometry import Box, clamp

# Debouncing of fixed zones, so that a subject who only passes through one is followed:
_ZONE_ENTRY_S = 1.0
_ZONE_EXIT_S = 0.3
_ZONE_HYSTERESIS_DEG = 1.5


class ShotPlanner:
    """Combines the composer's shot with the presets and zones."""

    def __init__(self, framing: FramingSettings, zone_map: ZoneMap, actuator: Actuator) -> None:
        self.zone_map = zone_map
        self._actuator = actuator
        image_box = Box(0, 0, *actuator.lens[:2])
        is_digital = actuator.kind == "digital"
        min_height_px = actuator.crop.min_height_px if is_digital and actuator.crop else 0.0
        self._composer_args = (framing, image_box, actuator.view, is_digital, min_height_px)
        self._composer = ShotComposer(*self._composer_args)
        self._subject_id = 0
        self._is_person = False
        self._previous_s = -math.inf
        self._zone_stable_s = -math.inf
        self._preset_name: str | None = None  # of the active fixed zone

    def plan_setpoint(
        self,
        state: State,
        objects: TrackedObjects | None,
        subject_id: int,
        time_s: float,
        zoom: float,
    ) -> Setpoint:
        """`objects` is None unless tracking. A new `subject_id` resets the shot's filters."""
        elapsed_s = time_s - self._previous_s
        dt_s = clamp(elapsed_s if math.isfinite(elapsed_s) else 0, 1e-3, 0.25)
        self._previous_s = time_s
        if subject_id != self._subject_id:
            self._composer = ShotComposer(*self._composer_args)
            self._subject_id = subject_id
            self._actuator.reset_subject()
        if objects is None:
            self._zone_stable_s = time_s
            return Setpoint(
                time_s,
                dt_s,
                is_subject_lost=state in ("recovering", "searching"),
                is_acquiring=state == "acquiring",
                idle_preset=self.zone_map.idle_preset,
                may_return=self._is_person,
            )
        self._is_person = objects.label == "person"
        if self.zone_map.zones:
            objects = objects._replace(others=tuple(filter(self.is_box_allowed, objects.others)))
        shot = self._composer.compose_shot(objects, zoom, dt_s)
        return Setpoint(time_s, dt_s, shot, self._update_zone_preset(objects.box, time_s))

    def is_box_allowed(self, box: Box) -> bool:
        """Whether the zones allow a subject to be acquired at `box` of the latest frame."""
        if not (self._actuator.kind and self.zone_map.zones):
            return True
        return self.zone_map.is_direction_allowed(self._actuator.compute_direction_deg(box.centre))

    def is_box_excluded(self, box: Box) -> bool:
        """Whether `box` of the latest frame is in a `never` zone."""
        if not (self._actuator.kind and self.zone_map.zones):
            return False
        return self.zone_map.is_direction_excluded(self._actuator.compute_direction_deg(box.centre))

    def _update_zone_preset(self, box: Box, time_s: float) -> Preset | None:
        """The preset of the fixed zone that contains `box`, after debouncing."""
        if not self.zone_map.zones:
            return None
        direction = self._actuator.compute_direction_deg(box.centre)
        name = self.zone_map.find_zone_preset(direction, self._preset_name, _ZONE_HYSTERESIS_DEG)
        debounce_s = _ZONE_EXIT_S if self._preset_name else _ZONE_ENTRY_S
        if name == self._preset_name or time_s - self._zone_stable_s > debounce_s:
            self._preset_name = name
            self._zone_stable_s = time_s
        return self.zone_map.presets.get(self._preset_name or "")
