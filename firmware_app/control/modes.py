"""The mode state machine, which both motors and the digital head run."""

import math
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from firmware_app.control.loss_recovery import LossRecovery, ScanPattern
from firmware_app.control.settings import LossSettings, Preset
from firmware_app.control.shot import Shot

NUDGE_VIEWS_PER_S = 0.4
_NUDGE_DURATION_S = 0.5


class Mode(Enum):
    """What the actuator is doing. The values are the status's `activity`."""

    CALIBRATE = "calibrate"
    STOPPED = "stopped"  # by a fault, or for lack of a connection
    NUDGE = "nudge"  # moving at the operator's speed, or probing a frozen image
    RELOCALIZE = "find"  # scanning for a keyframe
    FOLLOW = "follow"
    PRESET = "preset"
    AIM = "aim"  # going to a pose that the operator gave
    COAST = "coast"  # extrapolating a subject that has just been lost
    SEARCH = "search"  # scanning for a subject
    HOME = "home"
    HOLD = "hold"


class Nudge(NamedTuple):
    """A manual velocity. Each component is from -1 to 1."""

    right: float = 0
    up: float = 0
    zoom: int = 0
    until_s: float = -math.inf


class Setpoint(NamedTuple):
    """What the shot planner requests for one frame."""

    time_s: float = -math.inf
    dt_s: float = 0.0
    shot: Shot | None = None  # only while the subject is tracked
    zone_preset: Preset | None = None  # of a fixed zone; it overrides the shot
    is_subject_lost: bool = False
    is_acquiring: bool = False
    idle_preset: Preset | None = None
    may_return: bool = False  # the lost subject is a person, who usually returns where they left


class ModeMachine:
    """Owns the mode and all that selects it: pause, calibration, manual goals and loss recovery."""

    def __init__(self, loss: LossSettings, is_paused: bool) -> None:
        self.loss = loss
        self.mode = Mode.HOLD
        self.goal: Preset | None = None  # where the mode leads, if to a fixed pose
        self.is_paused = is_paused
        self.is_calibrating = False
        self.setpoint = Setpoint()
        self.nudge = Nudge()
        self.manual_goal: tuple[Mode, Preset] | None = None
        self.recovery: LossRecovery | None = None
        self._starts_recovery = loss.preset is not None  # so that it idles there from the start

    def update_mode(
        self,
        now_s: float,
        is_inhibited: bool = False,
        is_probing: bool = False,
        is_moving: bool = False,
        plan_relocalization: Callable[[], Preset | None] = lambda: None,
    ) -> None:
        """The one transition function. Conditions are in descending order of priority."""
        setpoint = self.setpoint
        may_relocalize = self.manual_goal if self.is_paused else setpoint.shot is None
        goal = None
        if self.is_calibrating:
            mode = Mode.CALIBRATE
        elif is_inhibited:
            mode = Mode.STOPPED
        elif is_probing or now_s < self.nudge.until_s:
            mode = Mode.NUDGE
        elif may_relocalize and (goal := plan_relocalization()):
            mode = Mode.RELOCALIZE
        elif self.is_paused:
            mode, goal = self.manual_goal or (Mode.HOLD, None)
        elif setpoint.shot:
            goal = setpoint.zone_preset
            mode = Mode.PRESET if goal else Mode.FOLLOW
        elif self.recovery:
            phase, goal = self.recovery.update(now_s, is_moving)
            mode = Mode(phase)
            goal = setpoint.idle_preset if mode is Mode.HOME else goal
        else:
            mode = Mode.HOLD
        self.mode = mode
        self.goal = goal

    def update_setpoint(
        self, setpoint: Setpoint, plan_search: Callable[[], ScanPattern | None] = lambda: None
    ) -> None:
        """Start loss recovery when the shot ends, and cancel it when there is one again."""
        had_shot = self.setpoint.shot is not None
        is_lost = setpoint.is_subject_lost or self._starts_recovery or had_shot
        self.setpoint = setpoint
        self._starts_recovery = False
        if setpoint.shot:
            self.recovery = None
        elif is_lost and not (self.is_paused or self.recovery):
            scan = plan_search() if setpoint.is_subject_lost or setpoint.is_acquiring else None
            self.recovery = LossRecovery(self.loss, setpoint.time_s, scan)

    def set_paused(self, is_paused: bool, manual_goal: tuple[Mode, Preset] | None = None) -> None:
        """Either value cancels the nudge, the manual goal and loss recovery."""
        self._starts_recovery = not is_paused and (self.is_paused or self.recovery is not None)
        self.is_paused = is_paused
        self.manual_goal = manual_goal
        self.recovery = None
        self.nudge = Nudge()

    def start_nudge(self, now_s: float, right: float, up: float, zoom: int) -> None:
        """It expires unless it is repeated."""
        self.nudge = Nudge(right, up, zoom, now_s + _NUDGE_DURATION_S)
