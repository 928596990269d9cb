"""The result of a calibration, as stored in calibration.json."""

from typing import Literal

import numpy as np
from pydantic import Field

from firmware_app.estimation.axis_model import AxisModel
from firmware_app.estimation.stored_model import FrozenModel
from firmware_app.geometry import Pair


class Mounting(FrozenModel):
    """Maps gimbal axes to image axes. By default, positive pan is right and positive tilt is up."""

    swapped: bool = False  # pan rotates the view up or down
    signs: tuple[Literal[-1, 1], Literal[-1, 1]] = (1, 1)

    def to_gimbal(self, right: float, up: float) -> Pair:
        pan, tilt = (up, right) if self.swapped else (right, up)
        return pan * self.signs[0], tilt * self.signs[1]

    def to_image(self, pan: float, tilt: float) -> Pair:
        first = pan * self.signs[0]
        second = tilt * self.signs[1]
        return (second, first) if self.swapped else (first, second)


class AxisCalibration(FrozenModel):
    """One axis's identified model, and the quality of the fit."""

    model: AxisModel
    explained_variance: float  # fraction of the observed rotation; 0 for an absent axis
    delay_std_s: float
    relative_speed_std: float


class Calibration(FrozenModel):
    """The mounting, the pan and tilt models, and the lens distortion."""

    version: Literal[1, 2] = 2  # 1 has no barrel
    hardware: dict[str, str] = Field(default={})  # what it was measured on; set when it is stored
    mounting: Mounting
    axes: tuple[AxisCalibration, AxisCalibration]
    barrel: float = Field(default=0.0, ge=0, le=1.5)

    def compute_speed_ratio(self, other: "Calibration") -> float:
        """Image rotation per command, relative to `other`, for the axis with the lower ratio."""
        ratios = []
        for axis, reference in zip(self.axes, other.axes, strict=True):
            commands = np.array(min(axis.model.codes, reference.model.codes, key=len) or [1])
            if axis.explained_variance and reference.explained_variance:
                demands = axis.model.compute_demand(commands)
                ratios.append(np.median(demands / reference.model.compute_demand(commands)))
        return float(min(ratios, default=1))
