"""Pointing error on real paths, in a closed loop after calibration, against the best-tuned PID."""

import math
import multiprocessing
from pathlib import Path
from unittest.mock import patch

import click
import numpy as np

from benchmarks import pid
from benchmarks.forecast import load_held_out_prior
from benchmarks.real_paths import load_real_paths
from firmware_app.evaluation.plots import create_figure
from firmware_app.evaluation.report import format_table
from firmware_app.simulation.driver import SimulationDriver
from firmware_app.simulation.mechanics import MotorSpec
from firmware_app.simulation.rig import Rig, RigSpec
from testing.closed_loop import ClosedLoopSimulation
from testing.people import create_person_world

DURATION_S = 16.0
SETTLED_S = 4.0
TUNING_S = 10.0
RIGS = [("pelco-d", 200), ("maestro", 100)]  # with the delay from command to image, in ms
_MARGIN = 0.2


def create_rig_spec(protocol: str, delay_ms: int) -> RigSpec:
    camera_delay_s = delay_ms / 1000 - MotorSpec().command_delay_s
    return RigSpec(protocol, silent=protocol == "pelco-d", camera_delay_s=camera_delay_s)


def compute_rms(trace) -> float:
    return float(np.sqrt(np.mean([error**2 for time_s, error in trace if time_s > SETTLED_S])))


def _create_driver(spec: RigSpec, path, person_index: int = 0) -> SimulationDriver:
    rig = Rig(spec, create_person_world(path, spec.hfov_deg / 4, person_index))
    rig.scene_start_s = math.inf
    return SimulationDriver(rig)


def _prepare_rig(rig: tuple) -> tuple:
    spec = create_rig_spec(*rig)
    gains = pid.tune_gains(spec, load_real_paths()[::5], TUNING_S)
    return spec, _create_driver(spec, lambda _: (0, 0)).calibrate(), gains


def _compare_controllers(
    spec: RigSpec, calibration, gains, index: int
) -> tuple[float, float, float]:
    """The RMS errors in degrees of the PID, of the gimbal, and of the gimbal with a crop."""
    path = load_real_paths()[index]
    with patch(
        "firmware_app.control.motion_predictor.load_default_prior",
        lambda: load_held_out_prior(path.fold),
    ):
        sections = {"framing": {"dead_zone": 0}, "output": {"margin": _MARGIN}}
        simulation = ClosedLoopSimulation(
            _create_driver(spec, path, index % 2), calibration, **sections
        )
    gimbal_errors = []
    crop_errors = []
    for step in simulation.run(DURATION_S):
        error_px = math.dist(step.subject.centre, step.decision.crop.centre)
        gimbal_errors.append((step.time_s, step.error_deg))
        crop_errors.append((step.time_s, math.degrees(error_px / simulation.driver.lens.focal_px)))
    return (
        compute_rms(pid.follow_path(spec, path, gains, DURATION_S)),
        compute_rms(gimbal_errors),
        compute_rms(crop_errors),
    )


def _compute_geometric_mean(values) -> float:
    return float(np.exp(np.log(values).mean()))


@click.command(help=__doc__)
@click.option("--plot", type=Path, default="pointing.png")
def main(plot: Path) -> None:
    indices = range(len(load_real_paths()))
    rows = []
    with multiprocessing.Pool() as pool:
        errors = [
            np.transpose(
                pool.starmap(_compare_controllers, [(*each, index) for index in indices], 1)
            )
            for each in pool.map(_prepare_rig, RIGS)
        ]
    with create_figure(plot, 1, 2, (10, 4)) as grid:
        for axes, rig, (pid_errors, gimbal_errors, crop_errors) in zip(
            np.ravel(grid), RIGS, errors, strict=True
        ):
            name = "{}, {} ms".format(*rig)
            ratios = pid_errors / gimbal_errors
            columns = pid_errors, gimbal_errors, crop_errors, ratios, pid_errors / crop_errors
            means = (f"{_compute_geometric_mean(each):.2f}" for each in columns)
            rows.append([name, *means, f"{(ratios < 1 / 1.1).sum()} of {len(ratios)}"])
            axes.loglog([0.1, 12], [0.1, 12], color="grey", label="as the PID")
            axes.loglog(pid_errors, gimbal_errors, "o", label="followcam's head")
            axes.loglog(pid_errors, crop_errors, ".", label="with the crop")
            axes.set(title=name, xlabel="The PID's error, degrees", ylabel="Our error, degrees")
    headings = "PID", "Ours", "Cropped", "PID / ours", "PID / cropped", "10% worse than the PID"
    print(format_table(["Head", *headings], rows))


if __name__ == "__main__":
    main()
