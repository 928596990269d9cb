"""RMS tracking error of each network, servo and UVC gimbal, relative to a serial one."""

import math
from concurrent.futures import ProcessPoolExecutor

import click
import numpy as np

from firmware_app.evaluation.report import format_table
from firmware_app.gimbal.settings import GimbalSettings
from firmware_app.simulation.driver import SimulationDriver
from firmware_app.simulation.rig import Rig, RigSpec
from firmware_app.simulation.world import World
from testing import trajectories
from testing.closed_loop import ClosedLoopSimulation
from testing.people import create_person_world
from testing.scenes import get_street_panorama

LOSSY = {"packet_loss_rate": 0.05}
# Case name: RigSpec options, and the serial case that is its baseline.
CASES = {
    "visca": ({"protocol": "visca"}, "visca"),
    "visca, TCP": ({"protocol": "visca", "over": "tcp"}, "visca"),
    "visca, UDP, 5% lost": ({"protocol": "visca", "over": "udp"} | LOSSY, "visca"),
    "visca, Sony's header, 5% lost": ({"protocol": "visca", "over": "sony"} | LOSSY, "visca"),
    "visca, UDP, 5% lost and 5% late": (
        {"protocol": "visca", "over": "udp", "packet_delay_rate": 0.05} | LOSSY,
        "visca",
    ),
    "onvif": ({"protocol": "onvif"}, "visca"),
    "uvc-speed": ({"protocol": "uvc-speed"}, "visca"),
    "siyi": ({"protocol": "siyi"}, "siyi"),
    "siyi, UDP, 5% lost": ({"protocol": "siyi", "over": "udp"} | LOSSY, "siyi"),
    "maestro": ({"protocol": "maestro"}, "maestro"),
    **{name: ({"protocol": name}, "maestro") for name in ("pca9685", "pwm", "pimoroni", "uvc")},
    "waveshare": ({"protocol": "waveshare"}, "waveshare"),
    "uvc, beside another of whole degrees": ({"protocol": "uvc"}, "waveshare"),
}


def measure_rms_error_deg(rig_options: dict, seconds: float, walks: int) -> float:
    """Calibrates, then tracks `walks` random walks. The first 2 s of each are excluded."""
    spec = RigSpec(silent=False, **rig_options)
    squared_errors = []
    calibration = SimulationDriver(Rig(spec, World(get_street_panorama()))).calibrate()
    for seed in range(walks):
        gimbal = GimbalSettings(**spec.to_gimbal_settings(), pan_limits_deg=(-80, 80))
        world = create_person_world(trajectories.create_random_walk(seed), 20)
        driver = SimulationDriver(Rig(spec, world, seed), gimbal)
        steps = ClosedLoopSimulation(driver, calibration, framing={"dead_zone": 0}).run(seconds)
        squared_errors += [step.error_deg**2 for step in steps if step.time_s > 2]
    return math.sqrt(np.mean(squared_errors))


@click.command(help=__doc__)
@click.option("--seconds", default=14.0)
@click.option("--walks", default=2)
@click.option("--only", default="", help="Run only the cases whose name contains this text.")
def main(seconds: float, walks: int, only: str) -> None:
    names = [name for name in CASES if only in name]
    with ProcessPoolExecutor() as pool:
        required = dict.fromkeys(names + [CASES[name][1] for name in names])
        futures = {
            name: pool.submit(measure_rms_error_deg, CASES[name][0], seconds, walks)
            for name in required
        }
        errors = {name: future.result() for name, future in futures.items()}
    rows = [
        [name, f"{errors[name]:.2f}", f"{errors[name] / errors[baseline]:.2f} of {baseline}'s"]
        for name in names
        if (baseline := CASES[name][1]) != name
    ]
    print(format_table(["Head", "RMS degrees", "Ratio"], rows))


if __name__ == "__main__":
    main()
