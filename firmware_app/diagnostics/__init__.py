"""`followcam doctor`: lists devices, checks the configured ones, and advises on each problem."""

from typing import Literal, NamedTuple


class CheckResult(NamedTuple):
    """One line of the report. Only the level PROBLEM makes the command fail."""

    level: Literal["found", "ok", "note", "PROBLEM"]
    message: str
