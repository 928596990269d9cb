"""The recording of a calibration in progress, and the elementary moves that it is made of.

A move is a generator that yields the command to hold until the next frame.
"""

import math
from collections.abc import Generator, Sequence

import numpy as np

from firmware_app.errors import FollowcamError
from firmware_app.estimation.axis_model import AxisModel
from firmware_app.estimation.calibration.command_log import CommandLog
from firmware_app.estimation.calibration.model_fit import AxisRecording
from firmware_app.estimation.calibration.result import Mounting
from firmware_app.estimation.lens import Rotation
from firmware_app.geometry import Floats, Pair
from firmware_app.gimbal.protocol import Pose, Traits

Moves = Generator[Floats, None, None]
AXIS_NAMES = ("pan", "tilt")
FRAME_TIME, RIGHT, UP, STEP_TIME = range(4)  # the columns of `Experiment.rows`
_MIN_TRAVEL_DEG = 3.0  # with less, the axis is treated as absent, as on a pan-only gimbal


class CalibrationError(FollowcamError):
    """Calibration failed. The message gives the cause and the remedy."""


class Experiment:
    """The available travel, the recorded commands and rotations, and the estimates so far."""

    def __init__(self, traits: Traits, start: Pose, limits_deg: Sequence[Pair]) -> None:
        self.is_speed_driven = traits.drive == "speed"
        self.rest_command = np.zeros(2) if self.is_speed_driven else np.array(start, float)
        low, high = (np.array(limits_deg) - np.array(start)[:, None]).T
        self.directions = np.where(high >= -low, 1, -1)  # towards the side with more travel
        self.travel_deg = np.maximum(high, -low)
        self.reverse_travel_deg = np.minimum(high, -low)
        self.is_present = self.travel_deg >= _MIN_TRAVEL_DEG
        self.present_axes: list[int] = np.flatnonzero(self.is_present).tolist()
        self.models = [AxisModel.from_traits(traits, axis) for axis in (0, 1)]
        self.mounting = Mounting()
        self.delay_s = 0.0  # a rough upper bound
        self.now_s = 0.0
        self.rows: list[list[float]] = []  # one for each frame
        self.commands = CommandLog(commands_expire=self.is_speed_driven)

    def record_step(self, frame_time_s: float, rotation: Rotation | None, command: Floats) -> None:
        self.rows.append(
            [frame_time_s, *(rotation[:2] if rotation else [math.nan] * 2), self.now_s]
        )
        self.commands.append(self.now_s, command)

    def restart_recording(self) -> None:
        self.rows = self.rows[-1:]
        self.commands.truncate()

    def get_recording(self, axis: int) -> AxisRecording:
        frame_times_s, right_deg, up_deg, _ = np.array(self.rows).T.copy()
        sent_s, *commands = self.commands.to_array(-math.inf, self.now_s).T.copy()
        rotations_deg = np.array(self.mounting.to_gimbal(right_deg, up_deg)[axis])
        return AxisRecording(sent_s, commands[axis], frame_times_s, rotations_deg)

    def get_rotations_deg(self, first_row: int) -> Floats:
        """Right and up, in each frame from `first_row` on; NaN where odometry failed."""
        return np.array(self.rows[first_row:])[:, RIGHT : UP + 1]

    def hold_command(self, command: Floats, duration_s: float) -> Moves:
        until_s = self.now_s + duration_s
        yield command
        while self.now_s < until_s - 0.01:
            yield command

    def hold_rest(self, duration_s: float) -> Moves:
        return self.hold_command(self.rest_command, duration_s)

    def wait_until_settled(self) -> Moves:
        return self.hold_rest(self.delay_s + 0.45)

    def pulse_axes(self, codes: Floats, durations_s: Floats) -> Moves:
        """Drive each axis for its duration, to the nearest frame."""
        start_s = self.now_s
        half_period_s = (self.now_s - self.rows[-5:][0][STEP_TIME]) / 10
        is_active = codes != 0
        while is_active.any():
            yield codes * is_active
            driven_s = self.commands.compute_driven_s(codes, start_s, self.now_s)
            is_active &= driven_s < durations_s - half_period_s
