"""Holds one coordinate of the view's goal while the subject moves within a dead band."""

import math

from firmware_app.geometry import Pair, clamp

_CATCH_UP_RATIO = 0.1  # by which an edge of the band closes, per distance that it is pushed
_REOPEN_LAG_S = 1.0
_MEAN_LAG_S = 2.0
_RECENTRE_FRACTION = 0.6  # of the band


class DeadBandFilter:
    """A backlash operator, which has the fewest reversals of any causal filter with its tolerance.

    The edge that the input pushes closes with distance, so that a long walk ends centred. A
    persistent offset within the band is reduced in one step.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._output: float | None = None
        self._openings = [1.0, 1.0]  # of the band's lower and upper edge, from 0 to 1
        self._mean_offset = 0.0  # of the input from the output

    def update(self, value: float, band: Pair, dt_s: float) -> float:
        """`band` is how far `value` may be below and above the output. (0, 0) passes it through."""
        output = value if self._output is None else self._output
        for index, sign in enumerate((-1, 1)):
            opening = self._openings[index]
            excess = sign * (value - output) - opening * band[index]
            if excess > 0 and band[index]:
                opening = max(opening - _CATCH_UP_RATIO * excess / band[index], 0)
            else:
                opening = 1 + (opening - 1) * math.exp(-dt_s / _REOPEN_LAG_S)
            self._openings[index] = opening
        below, above = (a * b for a, b in zip(self._openings, band, strict=True))
        if (pushed := clamp(output, value - above, value + below)) != output:
            output, self._mean_offset = pushed, 0.0
        offset = value - output
        self._mean_offset = offset + (self._mean_offset - offset) * math.exp(-dt_s / _MEAN_LAG_S)
        if not -band[0] <= self._mean_offset / _RECENTRE_FRACTION <= band[1]:
            output, self._mean_offset = output + self._mean_offset, 0.0
        self._output = output
        return output
