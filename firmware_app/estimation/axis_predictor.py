"""A Smith predictor for one axis.

The model runs on commands as they are sent, so it is `delay_s` ahead of the image. The difference
is the rotation that is not yet visible, and adding it removes the dead time from the loop.
"""

from bisect import bisect
from collections import deque

import numpy as np

from firmware_app.estimation.axis_model import CAMERA_DEG, SHAFT_DEG, SPEED_DEG_S, AxisModel
from firmware_app.estimation.calibration.online_identifier import OnlineIdentifier
from firmware_app.geometry import Pair

_HISTORY_S = 2.0


class AxisPredictor:
    """Simulates one axis from its commands, with a short history of the camera's angle."""

    def __init__(self, model: AxisModel, is_calibrated: bool) -> None:
        self.identifier = OnlineIdentifier(model, is_calibrated)
        self.command = 0.0
        self._state = np.zeros(3)
        self._history: deque[Pair] = deque()
        self._frame_time_s: float | None = None

    @property
    def model(self) -> AxisModel:
        return self.identifier.estimate.model

    @property
    def speed_deg_s(self) -> float:
        return float(self._state[SPEED_DEG_S])

    @property
    def backlash_offset_deg(self) -> float:
        """The shaft's angle less the camera's."""
        return float(self._state[SHAFT_DEG] - self._state[CAMERA_DEG])

    @property
    def pending_deg(self) -> float:
        """The rotation that has been commanded, and is not yet visible in the latest frame."""
        visible_deg = self._interpolate_angle_deg(self._frame_time_s or 0.0)
        return float(self._state[CAMERA_DEG]) - visible_deg

    @property
    def servo_deg(self) -> float:
        """The shaft of a position-driven axis, in the servo's degrees."""
        return float(self._state[SHAFT_DEG]) / self.model.gain

    def set_position(self, servo_deg: float) -> None:
        """Shift a position-driven axis's state and history to a measured position."""
        jump_deg = servo_deg * self.model.gain - float(self._state[SHAFT_DEG])
        self._state += (jump_deg, 0, jump_deg)
        self._history = deque((time_s, deg + jump_deg) for time_s, deg in self._history)
        self.command = servo_deg
        self.identifier.clear_commands()

    def record_command(self, now_s: float, command: float | None) -> None:
        """None is a stop, at which a position-driven axis keeps its last setpoint."""
        self.advance_to(now_s)
        self.command = (0 if self.model.codes else self.command) if command is None else command
        self.identifier.record_command(now_s, self.command)

    def advance_to(self, now_s: float) -> None:
        history = self._history
        if history:
            if now_s <= history[-1][0]:
                return
            self.model.advance_state(self._state, self.command, now_s - history[-1][0])
        angle_deg = float(self._state[CAMERA_DEG])
        if len(history) > 1 and history[-2][1] == history[-1][1] == angle_deg:
            history.pop()  # so that a long freeze uses no memory
        history.append((now_s, angle_deg))
        cutoff_s = min(now_s, self._frame_time_s or now_s) - _HISTORY_S
        while len(history) > 2 and history[1][0] < cutoff_s:
            history.popleft()

    def _interpolate_angle_deg(self, frame_time_s: float) -> float:
        """The modelled camera angle in the frame at `frame_time_s`."""
        time_s = frame_time_s - self.model.delay_s
        index = bisect(self._history, (time_s,))
        if not self._history:
            return float(self._state[CAMERA_DEG])
        if not 0 < index < len(self._history):
            return self._history[min(index, len(self._history) - 1)][1]
        before_s, before = self._history[index - 1]
        after_s, after = self._history[index]
        return before + (after - before) * (time_s - before_s) / (after_s - before_s)

    def predict_rotation_deg(self, frame_time_s: float) -> float:
        """The modelled rotation between the latest frame and one at `frame_time_s`."""
        last_s = frame_time_s if self._frame_time_s is None else self._frame_time_s
        return self._interpolate_angle_deg(frame_time_s) - self._interpolate_angle_deg(last_s)

    def record_rotation(self, frame_time_s: float, rotation_deg: float | None) -> None:
        self._frame_time_s = frame_time_s
        self.identifier.record_rotation(frame_time_s, rotation_deg)

    def refine_model(self, now_s: float, other: "AxisPredictor", is_trusted: bool) -> bool:
        """Refit the model, keeping a servo's angle continuous. Returns whether a fit was run."""
        previous = self.model
        if not self.identifier.is_converged:
            self.identifier.adopt_prior(other.identifier)
        was_fitted = is_trusted and self.identifier.refine_model(now_s)
        if self.model is not previous and not previous.codes:
            ratio = self.model.gain / previous.gain
            self._state *= ratio
            self._history = deque((time_s, deg * ratio) for time_s, deg in self._history)
        return was_fitted
