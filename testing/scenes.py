"""Small synthetic scenes with known ground truth."""

import hashlib
import math
import os
import pickle
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from firmware_app.estimation.calibration.result import Calibration
from firmware_app.geometry import Box, Image
from firmware_app.gimbal.settings import GimbalSettings
from firmware_app.simulation import drawing
from firmware_app.simulation.driver import SimulationDriver
from firmware_app.simulation.rig import Rig, RigSpec
from firmware_app.simulation.world import Figure, Trajectory, World

_Bgr = tuple[int, int, int]
get_street_panorama = cache(drawing.draw_street)
RED = (40, 40, 210)
BLUE = (200, 90, 30)
YELLOW = (40, 220, 230)


def draw_sprite(shirt: _Bgr = RED, trousers: _Bgr = (50, 45, 40)) -> Image:
    """Draw a BGRA person of 40x100 pixels."""
    sprite = np.zeros((100, 40, 4), np.uint8)
    cv2.circle(sprite, (20, 11), 10, (140, 170, 220, 255), cv2.FILLED)
    cv2.rectangle(sprite, (2, 22), (37, 58), (*shirt, 255), cv2.FILLED)
    cv2.line(sprite, (8, 28), (31, 52), (250, 250, 250, 255), 3)
    for left in (6, 23):
        cv2.rectangle(sprite, (left, 58), (left + 10, 99), (*trousers, 255), cv2.FILLED)
    return sprite


def draw_frame(*figures: tuple[Image, Box]) -> Image:
    """Draw a 480x360 street, and each (BGRA sprite, box) on it, back to front."""
    frame = get_street_panorama()[560:920, 200:680].copy()
    for sprite, box in figures:
        transform = np.array(
            [[box.w / sprite.shape[1], 0, box.x], [0, box.h / sprite.shape[0], box.y]]
        )
        warped = cv2.warpAffine(sprite, transform, (480, 360))
        mask = cv2.compare(cv2.extractChannel(warped, 3), 128, cv2.CMP_GT)
        cv2.copyTo(cv2.cvtColor(warped, cv2.COLOR_BGRA2BGR), mask, frame)
    return frame


def get_walking_box(index: float, speed_px: float = 2.0) -> Box:
    """Return the box in frame `index` of a sprite that moves right by `speed_px` per frame."""
    return Box(60 + speed_px * index, 130 + 15 * math.sin(index / 15), 40, 100)


def create_small_spec(**changes: Any) -> RigSpec:
    return replace(RigSpec(size_px=(320, 240), fps=20.0), **changes)


def create_driver(
    path: Trajectory = lambda _: (0.0, 0.0),
    spec: RigSpec | None = None,
    gimbal: GimbalSettings | None = None,
    panorama: Image | None = None,
    others: Sequence[Figure] = (),
) -> SimulationDriver:
    """Create a driver for a world in which the subject follows `path`, once scene time starts."""
    spec = spec or create_small_spec()
    world = World(
        get_street_panorama() if panorama is None else panorama,
        [Figure([draw_sprite()], spec.hfov_deg / 4, path), *others],
    )
    rig = Rig(spec, world)
    rig.scene_start_s = math.inf
    return SimulationDriver(rig, gimbal)


@cache
def get_calibration(spec: RigSpec) -> Calibration:
    """Calibrate a rig of `spec`. Processes share results in $FOLLOWCAM_TEST_CACHE, if it is set."""
    if not (cache_directory := os.environ.get("FOLLOWCAM_TEST_CACHE")):
        return create_driver(spec=spec).calibrate()
    path = Path(cache_directory, f"{hashlib.sha256(repr(spec).encode()).hexdigest()}.calibration")
    if not path.exists():
        temporary_path = path.with_suffix(f".{os.getpid()}")
        temporary_path.write_bytes(pickle.dumps(create_driver(spec=spec).calibrate()))
        temporary_path.replace(path)
    return pickle.loads(path.read_bytes())
