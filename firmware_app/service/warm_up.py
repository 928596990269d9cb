"""Loads every compiled kernel before the first frame, which would otherwise wait for them."""

import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
from numba.core import event

from firmware_app.association.descriptor import compute_descriptor
from firmware_app.estimation.axis_model import AxisModel
from firmware_app.estimation.lens import Lens, Rotation
from firmware_app.estimation.odometry.visual_odometry import VisualOdometry
from firmware_app.geometry import get_image_bounds
from firmware_app.tracking.tracker import Tracker


class _UncachedError(Exception):
    """A kernel is not in numba's cache."""


class _CompilationBlocker(event.Listener):  # type: ignore[misc]
    def on_start(self, event: event.Event) -> None:
        raise _UncachedError

    def on_end(self, event: event.Event) -> None:
        pass


@cache
def warm_up() -> None:
    """Load the numba kernels from the cache, after filling it if necessary."""
    try:
        with event.install_listener("numba:compile", _CompilationBlocker()):
            _run_kernels()
    except _UncachedError:
        # Compilation would keep 60 MB resident, so a subprocess does it.
        subprocess.run([sys.executable, "-m", __name__], cwd=Path(__file__).parents[2], check=False)
        _run_kernels()


def _run_kernels() -> None:
    frame = np.random.default_rng(0).integers(0, 255, (96, 128, 3), np.uint8)
    tracker = Tracker()
    tracker.init(frame, (40, 30, 30, 30))
    for _ in range(3):
        tracker.update(frame)
    compute_descriptor(frame, get_image_bounds(frame))
    odometry = VisualOdometry()
    for _ in range(2):
        odometry.measure_rotation(frame, Lens.from_hfov(128, 96, 60), None, Rotation(0.0, 0.0))
    times_s = np.arange(3.0)
    AxisModel().advance_state(np.zeros(3), 0.0, 0.1)
    AxisModel().simulate_angles(times_s, times_s, times_s)


if __name__ == "__main__":
    _run_kernels()
