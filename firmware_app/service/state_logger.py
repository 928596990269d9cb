"""Logs changes of state, rate-limited by a token bucket to spare an SD card."""

import logging
import math

from firmware_app.status import Status

log = logging.getLogger(__name__)
_BURST_LINES = 10
_REFILL_PERIOD_S = 30.0


class StateLogger:
    """Writes one line for each change of the state, the class or the pause."""

    def __init__(self) -> None:
        self._line = "starting"
        self._tokens = float(_BURST_LINES)
        self._logged_s = -math.inf

    def log_change(self, status: Status, now_s: float) -> None:
        is_calibrating = status.state == "calibrating"
        line = f"calibrating: {status.actuator.activity}" if is_calibrating else status.summary
        tokens = min(self._tokens + (now_s - self._logged_s) / _REFILL_PERIOD_S, _BURST_LINES)
        if line != self._line and tokens >= 1:
            has_reason = status.reason and not is_calibrating and status.state != "blind"
            log.info("%s%s", line, f": {status.reason}" if has_reason else "")
            self._line = line
            self._tokens = tokens - 1
            self._logged_s = now_s
