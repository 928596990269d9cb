"""The registry of active faults, and the monitors of faults that depend on time."""

import logging
import math
from collections import deque
from dataclasses import dataclass

from firmware_app.gimbal.protocol_session import COMMAND_TTL_S

log = logging.getLogger(__name__)
_LOG_SUPPRESSION_S = 60.0  # a fault that recurs within this time is not logged again
_OVERLOAD_WINDOW_S = 10.0
_OVERLOAD_STEP_COUNT = 3  # fewer overruns in the window are an isolated stall, such as a suspend
_SATURATED_STEP_COUNT = 6
_EVENT_FAULT_DURATION_S = 20.0


@dataclass
class _FaultEntry:
    message: str | None = None
    is_logged: bool = False
    logged_s: float = -math.inf


class FaultRegistry:
    """The active fault of each component, logged once when it begins and once when it clears."""

    def __init__(self) -> None:
        self._entries: dict[str, _FaultEntry] = {}

    def update(self, messages: dict[str, str | None], now_s: float) -> None:
        """A component that is None in `messages`, or absent from it, has no fault."""
        for component, message in (dict.fromkeys(self._entries) | messages).items():
            entry = self._entries.setdefault(component, _FaultEntry())
            entry.message = message
            if message and not entry.is_logged and now_s - entry.logged_s > _LOG_SUPPRESSION_S:
                log.warning("%s", message)
                entry.is_logged = True
                entry.logged_s = now_s
            elif entry.is_logged and not message:
                log.info("The %s fault has cleared.", component)
                entry.is_logged = False

    @property
    def active(self) -> dict[str, str]:
        return {name: entry.message for name, entry in self._entries.items() if entry.message}


class OverloadMonitor:
    """Reports a frame loop that repeatedly takes longer than a command stays valid."""

    def __init__(self) -> None:
        self._overrun_times_s: deque[float] = deque()
        self._consecutive_count = 0

    def record_step(self, duration_s: float, now_s: float) -> None:
        """`duration_s` excludes the wait for a frame."""
        is_overrun = duration_s > COMMAND_TTL_S
        self._consecutive_count = self._consecutive_count + 1 if is_overrun else 0
        if is_overrun:
            self._overrun_times_s.append(now_s)
        # The latest steps span more than the window if each takes many seconds.
        window_s = _OVERLOAD_WINDOW_S + _OVERLOAD_STEP_COUNT * duration_s
        while self._overrun_times_s and now_s - self._overrun_times_s[0] > window_s:
            self._overrun_times_s.popleft()

    @property
    def is_saturated(self) -> bool:
        """Whether every recent step overran, so that no move can be completed."""
        return self._consecutive_count >= _SATURATED_STEP_COUNT

    @property
    def fault(self) -> str | None:
        if len(self._overrun_times_s) < _OVERLOAD_STEP_COUNT:
            return None
        return (
            f"The processor is overloaded: frames take over {COMMAND_TTL_S} s each, so the head "
            "keeps stopping. Stop other programs, check the cooling, or lower camera.width or "
            "output.size."
        )


class EventFault:
    """A past failure, which is a fault until some time after its cause has cleared."""

    def __init__(self) -> None:
        self._expiry_s = math.inf
        self._has_expired = False

    def update(self, message: str | None, is_cause_present: bool, now_s: float) -> str | None:
        """Return `message` until it has expired. A `message` of None resets the timer."""
        if message is None or is_cause_present or math.isinf(self._expiry_s):
            self._expiry_s = now_s + _EVENT_FAULT_DURATION_S
        self._has_expired = message is not None and (self._has_expired or now_s > self._expiry_s)
        return None if self._has_expired else message
