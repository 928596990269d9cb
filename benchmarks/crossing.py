"""How often a simulated gimbal keeps its subject when a distractor crosses in front."""

import math
import multiprocessing
import random
from functools import partial

import click
import numpy as np

from benchmarks.folds import load_detector
from firmware_app.evaluation.report import format_table
from firmware_app.simulation.driver import SimulationDriver
from firmware_app.simulation.rig import Rig
from firmware_app.simulation.world import Figure, World
from testing import trajectories
from testing.closed_loop import ClosedLoopSimulation
from testing.people import load_person_sprites
from testing.scenes import create_small_spec, get_calibration, get_street_panorama

_SPEC = create_small_spec(size_px=(480, 360))
_MEETING_S = 6.0


def simulate_crossing(seed: int, use_detector: bool) -> tuple[bool, bool]:
    """Whether it ends on the subject, and whether the gimbal stayed within 10 degrees of them."""
    rng = random.Random(seed)
    subject, sprite = rng.sample(load_person_sprites(), 2)
    path = rng.choice(
        [
            lambda t: (1.2 * math.sin(0.8 * t), 0),
            trajectories.create_random_walk(seed, 12),
            trajectories.create_dashes(seed, 15),
        ]
    )
    speed_deg_s = rng.choice([-1, 1]) * rng.uniform(5, 20)
    right, up = path(_MEETING_S)
    up += rng.uniform(-3, 0)
    distractor = Figure(
        sprite, rng.uniform(22, 28), lambda t: (right + speed_deg_s * (t - _MEETING_S), up)
    )
    rig = Rig(_SPEC, World(get_street_panorama(), [Figure(subject, 22, path), distractor]), seed)
    rig.scene_start_s = math.inf
    simulation = ClosedLoopSimulation(
        SimulationDriver(rig), get_calibration(_SPEC), load_detector() if use_detector else None
    )
    steps = [
        (step.error_deg, step.decision.tracking.state) for step in simulation.run(2 * _MEETING_S)
    ]
    error_deg, state = steps[-1]
    return error_deg < 5 and state == "tracking", max(steps)[0] < 10


@click.command(help=__doc__)
@click.option("--seed", default=1000, help="The first seed. Those under 1000 were used in tuning.")
@click.option("--crossings", default=200)
def main(seed: int, crossings: int) -> None:
    load_person_sprites(), get_calibration(_SPEC)  # before the fork, so that they are shared
    rows = []
    seeds = range(seed, seed + crossings)
    with multiprocessing.Pool() as pool:
        for name, use_detector in (("with the detector", True), ("without", False)):
            results = pool.map(partial(simulate_crossing, use_detector=use_detector), seeds, 1)
            rows.append([name, *(f"{fraction:.0%}" for fraction in np.mean(results, axis=0))])
    print(
        format_table(
            [f"{crossings} crossings", "Ends on the subject", "Never 10 degrees off"], rows
        )
    )


if __name__ == "__main__":
    main()
