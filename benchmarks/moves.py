"""Transient response of a simulated gimbal to changes of subject and sudden losses.

The controller gets scripted boxes with a tracker's noise, so that outliers can be injected. The
gimbal's rotation is measured from rendered images, as in the daemon.
"""

import math
import multiprocessing
from typing import NamedTuple

import click
import numpy as np

from firmware_app.evaluation.report import format_table
from firmware_app.gimbal.settings import GimbalSettings
from firmware_app.simulation.mechanics import MotorSpec
from testing import trajectories
from testing.closed_loop import ClosedLoopSimulation
from testing.scenes import create_driver, create_small_spec, get_calibration
from testing.stub_followers import ScriptedFollower

_AFTER_S = 4.0


class TransientResult(NamedTuple):
    kind: str
    deviation_deg: float  # overshoot for a change of subject, and distance from the path for a loss
    max_speed_deg_s: float
    final_error_deg: float


def _create_simulation(rng, path) -> ClosedLoopSimulation:
    protocol = str(rng.choice(["pelco-d", "pelco-d", "visca", "maestro"]))
    spec = create_small_spec(
        protocol=protocol,
        silent=protocol == "pelco-d",
        motor_spec=MotorSpec(),
        fps=float(rng.choice([15, 30])),
        camera_delay_s=float(rng.choice([0.08, 0.18, 0.28])),
    )
    framing = {"dead_zone": float(rng.choice([0, 0.05]))}
    gimbal = GimbalSettings(protocol=protocol, port="x", pan_limits_deg=(-90, 90))
    return ClosedLoopSimulation(
        create_driver(path, spec, gimbal), get_calibration(spec), framing=framing, target={}
    )


def _choose_path(rng, seed: int):
    paths = (
        trajectories.create_slalom(rng.uniform(8, 20)),
        trajectories.create_random_walk(seed),
        trajectories.create_dashes(seed, 25),
    )
    return paths[rng.integers(3)]


def _record_response(simulation: ClosedLoopSimulation, start_s: float) -> np.ndarray:
    """Pan, tilt and speed in each frame, from `start_s` on."""
    mechanics = simulation.driver.rig.mechanics
    rows = [
        (step.time_s, *step.view_deg, *mechanics.view_deg_s)
        for step in simulation.run(start_s + _AFTER_S)
    ]
    return np.array([row[1:] for row in rows if row[0] >= start_s])


def simulate_subject_change(seed: int) -> TransientResult:
    """From a moving subject to a stationary one. In half of the cases the ID does not change."""
    rng = np.random.default_rng(seed)
    base_path = _choose_path(rng, seed)
    event_s = rng.uniform(3, 8)
    offset_deg = np.array([rng.choice([-1, 1]) * rng.uniform(8, 24), rng.uniform(-6, 6)])
    goal_deg = tuple(base_path(event_s) + offset_deg)
    has_new_id = rng.random() < 0.5

    def get_direction(time_s):
        return base_path(time_s) if time_s < event_s else goal_deg

    def get_measurement(time_s):
        follower.subject_id = has_new_id and time_s >= event_s
        return get_direction(time_s)

    simulation = _create_simulation(rng, get_direction)
    follower = ScriptedFollower(simulation, get_measurement, rng)
    simulation.pipeline.target_manager = follower
    rows = _record_response(simulation, event_s)
    overshoot_deg = ((rows[:, :2] - goal_deg) @ offset_deg / np.hypot(*offset_deg)).max()
    speed_deg_s = np.hypot(*rows[:, 2:].T).max()
    return TransientResult(
        "change of subject", max(overshoot_deg, 0), speed_deg_s, math.dist(rows[-1, :2], goal_deg)
    )


def simulate_loss(seed: int) -> TransientResult:
    """A loss after one outlier, of a subject that is moving or has been stationary for 1 s.

    From the outlier's arrival on, it measures the gimbal's distance from the segment of the path
    between the last observation and the end of coasting.
    """
    rng = np.random.default_rng(seed)
    base_path = _choose_path(rng, seed)
    event_s = rng.uniform(4, 9)
    is_stationary = rng.random() < 0.5
    heading = rng.uniform(0, math.tau)
    outlier_deg = np.exp(rng.uniform(0, math.log(25))) * np.array(
        [math.cos(heading), 0.5 * math.sin(heading)]
    )
    outliers = [outlier_deg]

    def get_direction(time_s):
        # The subject decelerates for 0.5 s.
        slowing_s = min(max(time_s - event_s + 1.5, 0), 0.5)
        return (
            base_path(min(time_s, event_s - 1.5) + slowing_s - slowing_s**2)
            if is_stationary
            else base_path(time_s)
        )

    def get_measurement(time_s):
        if time_s < event_s:
            return get_direction(time_s)
        return tuple(get_direction(time_s) + outliers.pop()) if outliers else None

    simulation = _create_simulation(rng, get_direction)
    simulation.pipeline.target_manager = ScriptedFollower(simulation, get_measurement, rng)
    delay_s = simulation.driver.rig.spec.camera_delay_s
    rows = _record_response(simulation, event_s + delay_s)
    segment = np.array(
        [get_direction(event_s + ahead_s) for ahead_s in np.arange(0, delay_s + 0.4, 0.02)]
    )
    deviations_deg = np.linalg.norm(rows[:, None, :2] - segment, axis=2).min(axis=1)
    kind = "loss while standing" if is_stationary else "loss on the move"
    return TransientResult(
        kind, deviations_deg.max(), np.hypot(*rows[:, 2:].T).max(), deviations_deg[-1]
    )


def run_case(seed: int) -> TransientResult:
    return (simulate_subject_change, simulate_loss)[seed % 2](seed)


@click.command(help=__doc__)
@click.option("--seed", default=10_000, help="The first case's. Lower seeds were used in tuning.")
@click.option("--cases", default=200)
def main(seed: int, cases: int) -> None:
    with multiprocessing.Pool() as pool:
        results = pool.map(run_case, range(seed, seed + cases))
    rows = []
    for kind in sorted({result.kind for result in results}):
        deviations, speeds, _ = np.array([r[1:] for r in results if r.kind == kind]).T
        figures = np.median(deviations), deviations.max(), speeds.max()
        rows.append([kind, str(len(deviations)), *(f"{figure:.1f}" for figure in figures)])
    headings = ["Case", "Cases", "Overshoot or deviation: median", "Maximum", "Fastest, deg/s"]
    print(format_table(headings, rows))


if __name__ == "__main__":
    main()
