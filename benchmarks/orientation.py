"""The orientation error of a Pelco-D gimbal without feedback, in simulated time."""

import math
import multiprocessing
import random
from dataclasses import replace
from functools import partial

import click
import cv2
import numpy as np

from firmware_app.camera.files import VideoReader
from firmware_app.detection.detector import Detector
from firmware_app.evaluation.report import format_table
from firmware_app.gimbal.settings import GimbalSettings
from firmware_app.simulation.driver import SimulationDriver
from firmware_app.simulation.rig import Rig, RigSpec
from firmware_app.simulation.video_scene import VideoScene
from firmware_app.simulation.world import Figure
from testing import trajectories
from testing.closed_loop import ClosedLoopSimulation
from testing.dataset_paths import SHARED_DIRECTORY
from testing.scenes import (
    BLUE,
    YELLOW,
    create_driver,
    create_small_spec,
    draw_sprite,
    get_calibration,
)

_DAY_S = 1200
_RESTART_EVERY_S = 6.0
PATHS = {
    "wandering": trajectories.create_random_walk(11),
    "laps, looking down on the way back": lambda t: (
        40 * math.sin(0.3 * t),
        12 * math.cos(0.3 * t) - 12,
    ),
}
_DISTRACTORS = [
    Figure([draw_sprite(BLUE)], 30, lambda t: (130 * math.sin(0.11 * t + 1), -14)),
    Figure([draw_sprite(YELLOW)], 22, lambda t: (100 * math.sin(0.17 * t + 2), 16)),
]
CLIPS = (  # from static cameras
    "clips/ADL-Rundle-6/video.mp4",
    "clips/one-by-one-person-detection.mp4",
    "clips/hall.mp4",
    # Not used in tuning.
    "clips/PETS09-S2L1/video.mp4",
    "clips/TUD-Campus/video.mp4",
    "otb/Subway",
)


def measure_long_run(case: tuple[str, bool], minutes: float) -> list[str]:
    """One table row, for a rendered scene with faults, day and night, and sensor noise."""
    name, is_calibrated = case
    driver = create_driver(PATHS[name], others=_DISTRACTORS)
    rng = random.Random(0)
    true_deg = []
    simulation = ClosedLoopSimulation(
        driver, get_calibration(create_small_spec()) if is_calibrated else None
    )
    rig = driver.rig
    render_exposure = driver.rig.render_exposure
    handle_bytes = driver.rig.firmware.handle_bytes
    noise = np.random.default_rng(0).normal(0, 2, (7, 240, 320, 3)).astype(np.int8)

    def render_with_faults(exposure):
        true_deg[:] = exposure.view.orientation_deg
        light = (0.65 + 0.35 * math.cos(math.tau * exposure.capture_s / _DAY_S)) * (fault != "dark")
        return cv2.addWeighted(
            render_exposure(exposure), light, rng.choice(noise), 1, 0, dtype=cv2.CV_8U
        )

    rig.render_exposure = render_with_faults
    errors_deg = []
    while driver.now_s < 60 * minutes:
        for fault, duration_s in (
            (rng.choice(["jam", "unresponsive", "dark", *[""] * 12]), 0.4),
            ("", 1),
        ):
            rig.mechanics.jammed = fault == "jam"
            rig.firmware.handle_bytes = (lambda _: b"") if fault == "unresponsive" else handle_bytes
            list(simulation.run(duration_s))
        errors_deg.append(
            math.dist(simulation.motors.estimator.orientation.orientation_deg, true_deg)
        )
    cells = (f"{deg:.1f}" for deg in (np.median(errors_deg), max(errors_deg), errors_deg[-1]))
    return [name, ("no", "yes")[is_calibrated], *cells]


def simulate_video(clip: str, is_displaced: bool) -> list[tuple]:
    """Follow any person. Returns each frame's error, confidence flag and fault flag."""
    path = SHARED_DIRECTORY / "data" / clip
    video = VideoReader(next(path.glob("*.mp4"), path))
    scene = VideoScene(video)
    rng = random.Random(0)
    true_deg = []
    spec = replace(RigSpec(), size_px=scene.size_px, hfov_deg=scene.hfov_deg)
    right, up = scene.max_angles_deg
    limits = {"pan_limits_deg": (-right, right), "tilt_limits_deg": (-up, up)}
    rig = Rig(spec, scene)
    rig.scene_start_s = math.inf
    render_exposure = rig.render_exposure
    rig.render_exposure = lambda exposure: (
        true_deg.append(exposure.view.orientation_deg) or render_exposure(exposure)
    )
    driver = SimulationDriver(rig, GimbalSettings(protocol="pelco-d", port="x", **limits))
    target = {"class": "person", "give_up_s": 1}
    simulation = ClosedLoopSimulation(driver, get_calibration(spec), Detector(), target=target)
    rows = []
    while not scene.ended:
        for _ in simulation.run(min(_RESTART_EVERY_S, video.frame_count / video.fps / 3)):
            estimator = simulation.motors.estimator
            distance_deg = math.dist(estimator.orientation.orientation_deg, true_deg[-1])
            error_deg = distance_deg if estimator.motion.is_frame_new else math.nan
            if not scene.ended:
                rows.append(
                    (error_deg, estimator.is_confident, bool(simulation.motors.safety.fault))
                )
        if is_displaced:
            simulation.restart(target=target)
            for motor, max_deg in zip(rig.mechanics.motors, (right, up), strict=True):
                motor.displace_shaft(rng.uniform(-0.7, 0.7) * max_deg - motor.shaft_deg)
            list(driver.iter_exposures(0.3))
    return rows


def measure_video(case: tuple[str, bool]) -> list[str]:
    errors_deg, is_confident, has_fault = np.array(simulate_video(*case)).T
    errors_deg = errors_deg[is_confident > 0]
    cells = (f"{deg:.1f}" for deg in (np.nanmedian(errors_deg), np.nanmax(errors_deg)))
    name = case[0].split("/")[1].removesuffix(".mp4")
    return [
        name,
        ("no", "yes")[case[1]],
        f"{is_confident.mean():.0%}",
        *cells,
        f"{has_fault.mean():.0%}",
    ]


@click.command(help=__doc__)
@click.option("--minutes", default=30.0, help="Of simulated time, in each rendered case.")
def main(minutes: float) -> None:
    with multiprocessing.Pool() as pool:
        rows = pool.map(
            measure_video, [(clip, is_displaced) for clip in CLIPS for is_displaced in (0, 1)], 1
        )
        heading = ["Clip", "Displaced", "Confident", "Median error", "Max", "Head fault"]
        print(format_table(heading, rows), end="\n\n", flush=True)
        cases = [(name, is_calibrated) for name in PATHS for is_calibrated in (True, False)]
        rows = pool.map(partial(measure_long_run, minutes=minutes), cases, 1)
        print(format_table(["Path", "Calibrated", "Median error", "Max", "Final"], rows))


if __name__ == "__main__":
    main()
