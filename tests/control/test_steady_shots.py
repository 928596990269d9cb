"""Dead bands, a steady zoom, and waiting for a person where they left."""

import math

import numpy as np
import pytest

from firmware_app.control.dead_band import DeadBandFilter
from firmware_app.control.loss_recovery import SubjectExit
from firmware_app.control.settings import Preset
from firmware_app.control.shot import Shot
from firmware_app.control.zoom_control import compute_max_zoom_in
from firmware_app.geometry import Box
from testing.stub_followers import ScriptedFollower
from tests.control.scenarios import create_calibrated_simulation, interpolate_path


def filter_values(values, band=(1, 1)):
    dead_band = DeadBandFilter()
    return np.array([dead_band.update(value, band, 0.04) for value in values])


def test_dead_band_holds_through_oscillation_within_it():
    assert not filter_values(0.9 * np.sin(np.arange(500) / 10)).any()


def test_dead_band_ends_a_long_move_centred():
    outputs = filter_values(np.linspace(0, 20, 200))
    assert np.diff(outputs).min() >= 0
    assert outputs[-1] == pytest.approx(20)


def test_dead_band_reduces_a_persistent_offset_in_one_step():
    outputs = filter_values([0, *[0.95] * 500])
    assert np.count_nonzero(np.diff(outputs)) == 1
    assert 0.5 < outputs[-1] <= 0.95


def test_empty_dead_band_passes_its_input_through():
    values = np.random.default_rng(0).normal(size=50)
    assert filter_values(values, (0, 0)) == pytest.approx(values)


@pytest.mark.parametrize("point_px", [(600, 180), (100, 180), (320, 90)])
def test_zooming_in_cannot_push_an_off_centre_head_out_of_view(point_px):
    shot = Shot(point_px, (0.5, 0.5), 60, 20, 0.12, 0.1)
    image_box = Box(0, 0, 640, 360)
    assert compute_max_zoom_in(shot._replace(point_px=(320, 180)), image_box) > math.log(6)
    view = image_box.scale_by(1.001 * math.exp(-compute_max_zoom_in(shot, image_box)))
    assert view.contains((point_px[0], point_px[1] - 20))


@pytest.mark.parametrize(
    ("exit_deg", "is_endless", "expected_deg"),
    [((10, 5), False, (0, 0)), ((-50, 20), False, (-29, 6)), ((400, 0), True, (19, 0))],
)
def test_idle_pose_shifts_only_as_far_as_the_exit_requires(exit_deg, is_endless, expected_deg):
    preset = SubjectExit(exit_deg, 0).shift_preset(Preset(zoom=1), (60, 40), is_endless)
    assert (preset.pan_deg, preset.tilt_deg, preset.zoom) == pytest.approx((*expected_deg, 1))


class GesturingFollower(ScriptedFollower):
    """Reports a person's box as a tracker would: truncated by the image, and with gestures."""

    label = "person"

    def process_frame(self, *_):
        result = super().process_frame()
        if self.box is None:
            return result
        is_gesturing = self._exposure.capture_s % 4 > 2.5
        box = self.box._replace(w=self.box.w * (1.7 if is_gesturing else 1))
        box = Box(*map(float, box.intersection(Box(0, 0, *self._rig.spec.size_px))))
        return result._replace(box=box, objects=result.objects._replace(box=box, body=box))


def test_gestures_move_neither_zoom_nor_tilt():
    simulation = create_calibrated_simulation(lambda _: (0, 0), framing={"shot": "waist"})
    rng = np.random.default_rng(0)
    simulation.pipeline.target_manager = GesturingFollower(simulation, lambda _: (0, 0), rng)
    views = [step.exposure.view for step in simulation.run(14) if step.time_s > 6]
    assert len({view.zoom for view in views}) == 1
    assert views[0].zoom > 3
    assert np.ptp([view.orientation_deg[1] for view in views]) < 0.1


@pytest.mark.parametrize(
    ("sections", "max_pan_deg"), [({"profile": "presenter"}, 90), ({}, 30)], ids=["door", "limit"]
)
def test_exit_stays_in_view_until_the_timeout(sections, max_pan_deg):
    """The person disappears 42 degrees from home, whose view ends at 31."""
    path = interpolate_path((0, 0), (3, 42))
    simulation = create_calibrated_simulation(
        path,
        gimbal={"pan_limits_deg": (-90, max_pan_deg)},
        loss={"hold_s": 0.5, "search_s": 0 if sections else 3, "watch_exit_s": 6},
        **sections,
    )
    simulation.pipeline.target_manager = GesturingFollower(
        simulation, lambda time_s: path(time_s) if time_s < 4 else None, np.random.default_rng(0)
    )
    steps = list(simulation.run(12.5))
    views = [step.exposure.view for step in steps if 5.5 < step.time_s < 10]
    assert all(0 < view.project((42, 0))[0] < view.size_px[0] for view in views)
    assert views[-1].zoom == 1
    assert abs(steps[-1].view_deg[0]) < 2
