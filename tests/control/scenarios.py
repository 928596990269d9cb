"""Helpers for closed-loop scenarios."""

import math

import numpy as np

from firmware_app.framing.commands import OperatorCommand, QueuedCommand
from firmware_app.gimbal.settings import GimbalSettings
from testing.closed_loop import ClosedLoopSimulation
from testing.scenes import create_driver, create_small_spec, get_calibration

NO_DEAD_ZONE = {"dead_zone": 0}


def create_calibrated_simulation(path, spec=None, gimbal=None, **sections):
    spec = spec or create_small_spec()
    gimbal = GimbalSettings(protocol=spec.protocol, port="x", **gimbal or {})
    return ClosedLoopSimulation(
        create_driver(path, spec, gimbal), get_calibration(spec), **sections
    )


def get_pan_angles(steps):
    return np.array([step.view_deg[0] for step in steps])


def interpolate_path(*points):
    """A piecewise linear path through `points`, which are (seconds, degrees right)."""
    return lambda time_s: (float(np.interp(time_s, *zip(*points, strict=True))), 0.0)


def run_simulation(simulation, duration_s):
    for _ in simulation.run(duration_s):
        pass


def submit_command(simulation, do, **fields):
    simulation.commands.append(QueuedCommand(OperatorCommand(do=do, **fields)))


def select_subject(simulation):
    """Send a `follow` command with the subject's box, as an operator would after a restart."""
    *_, last = simulation.run(0.3)
    rig = simulation.driver.rig
    submit_command(
        simulation, "follow", box=rig.scene.get_subject_box(rig.view, last.time_s - 0.05)
    )


def measure_pose_error_deg(simulation):
    """Pause, and return the distance between the estimated pose and the true one at rest."""
    submit_command(simulation, "pause")
    *_, last = simulation.run(1.5)
    return math.dist(simulation.motors.estimator.pose, last.view_deg)
