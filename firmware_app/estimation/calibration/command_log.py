"""The commands that a gimbal received during calibration, which a busy loop may delay or drop."""

import math
from bisect import bisect_left

import numpy as np

from firmware_app.geometry import Floats
from firmware_app.gimbal.protocol_session import COMMAND_TTL_S

_LATENCY_GAIN = 0.05


class CommandLog:
    """Times are send times less the mean compute latency.

    The fitted delay then includes that mean, as the controller needs, but none of its jitter.
    """

    def __init__(self, commands_expire: bool) -> None:
        self._lifetime_s = COMMAND_TTL_S if commands_expire else math.inf
        self._rows: list[tuple[float, ...]] = []  # time_s, pan, tilt
        self._mean_latency_s: float | None = None

    def append(self, now_s: float, command: Floats) -> None:
        self._rows.append((now_s, *command.tolist()))

    def correct_latest(self, latency_s: float | None) -> None:
        """The latest command was sent `latency_s` after its step began; never, if None."""
        time_s, *command = self._rows[-1]
        if latency_s is None:
            del self._rows[max(len(self._rows) - 1, 1) :]
            return
        mean_s = latency_s if self._mean_latency_s is None else self._mean_latency_s
        self._mean_latency_s = mean_s + _LATENCY_GAIN * (latency_s - mean_s)
        previous_s = self._rows[-2][0] if len(self._rows) > 1 else -math.inf
        self._rows[-1] = max(time_s + latency_s - mean_s, previous_s), *command

    def truncate(self) -> None:
        """Keep only the command that is in force."""
        del self._rows[:-1]

    def to_array(self, since_s: float, until_s: float) -> Floats:
        """Rows of time_s, pan and tilt, with a stop wherever the link let a speed expire."""
        rows = self._rows[max(bisect_left(self._rows, (since_s,)) - 1, 0) :]
        next_times_s = [*(row[0] for row in rows[1:]), until_s]
        stops = [
            (row[0] + self._lifetime_s, 0.0, 0.0)
            for row, next_s in zip(rows, next_times_s, strict=True)
            if next_s > row[0] + self._lifetime_s
        ]
        return np.array(sorted(rows + stops, key=lambda row: row[0]))

    def compute_driven_s(self, command: Floats, since_s: float, until_s: float) -> Floats:
        """For each axis, how long its part of `command` was in force. `since_s` may be rough."""
        rows = self.to_array(since_s, until_s)
        driven_s: Floats = np.diff(rows[:, 0], append=until_s) @ (rows[:, 1:] == command)
        return driven_s
