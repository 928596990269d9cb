"""One outlier causes no fast move, and a change of subject causes a smooth one."""

import math

import numpy as np
import pytest

from firmware_app.simulation.world import Figure
from testing import trajectories
from testing.scenes import BLUE, draw_sprite
from testing.stub_followers import ScriptedFollower
from tests.control.scenarios import (
    NO_DEAD_ZONE,
    create_calibrated_simulation,
    get_pan_angles,
    run_simulation,
    submit_command,
)


@pytest.mark.parametrize("outlier_deg", [1, 3, -8, 25])
@pytest.mark.parametrize("is_lost", [True, False])
def test_single_outlier_after_slalom_and_stop_causes_no_fast_move(outlier_deg, is_lost):
    def get_direction(time_s):
        return trajectories.create_slalom()(min(time_s, 9))

    def get_measurement(time_s):
        if time_s > 10 and outliers:
            return get_direction(10)[0] + outliers.pop(), 0
        return None if time_s > 10 and is_lost else get_direction(time_s)

    simulation = create_calibrated_simulation(get_direction, framing=NO_DEAD_ZONE)
    outliers = [outlier_deg]
    simulation.pipeline.target_manager = ScriptedFollower(
        simulation, get_measurement, np.random.default_rng(0)
    )
    run_simulation(simulation, 10)
    mechanics = simulation.driver.rig.mechanics
    rows = np.array([(step.error_deg, abs(mechanics.view_deg_s[0])) for step in simulation.run(3)])
    assert (rows.max(axis=0) < (3, 25)).all()


@pytest.mark.parametrize("direction", [1, -1])
def test_selecting_subject_20_degrees_away_moves_smoothly(direction):
    simulation = create_calibrated_simulation(lambda t: (6 * math.sin(t), 0), framing=NO_DEAD_ZONE)
    rig = simulation.driver.rig
    rig.scene.figures.append(
        other := Figure([draw_sprite(BLUE)], 15, lambda _: (20 * direction, 0))
    )
    *_, last = simulation.run(2 * math.pi)
    submit_command(simulation, "follow", box=other.project_box(rig.view, last.time_s))
    pan = direction * get_pan_angles(simulation.run(4))
    assert 19.5 < pan.max() < 21
    assert np.diff(pan[::2]).max() * 10 < 45
