"""The estimate of a person's full height, from partial and noisy boxes."""

import numpy as np
import pytest

from firmware_app.framing.height_estimator import HeightEstimator
from firmware_app.geometry import Box

IMAGE_BOX = Box(0, 0, 1280, 720)
FULL_BODY = Box(500, 200, 150, 400)


def estimate_heights(estimator, duration_s, get_box, zoom=1):
    """The estimates at a zoom of 1. `get_box` takes the elapsed time."""
    boxes = map(get_box, np.arange(0, duration_s, 0.04).tolist())
    return np.array([estimator.update(box, IMAGE_BOX, zoom, 0.04) / zoom for box in boxes])


@pytest.fixture
def estimator():
    estimator = HeightEstimator()
    estimate_heights(estimator, 2, lambda _: FULL_BODY)
    return estimator


def test_gestures_in_a_waist_shot_do_not_change_the_estimate(estimator):
    def get_box(time_s):
        return Box(400, 90, 750 if time_s % 6 > 3.5 else 400, 630)

    assert estimate_heights(estimator, 30, get_box, zoom=2.8) == pytest.approx(400)


def test_narrow_box_behind_a_desk_is_not_taken_as_a_full_body(estimator):
    heights = estimate_heights(estimator, 20, lambda _: FULL_BODY._replace(w=125, h=260))
    assert heights == pytest.approx(400)


def test_box_truncated_by_a_side_of_the_image_does_not_change_the_estimate(estimator):
    assert estimate_heights(estimator, 20, lambda _: Box(1220, 200, 60, 260)) == pytest.approx(400)


@pytest.mark.parametrize("factor", [0.5, 1.5])
def test_estimate_follows_a_walk_in_depth(estimator, factor):
    heights = estimate_heights(estimator, 5, lambda t: FULL_BODY.scale_by(factor ** (t / 5)))
    assert heights[-1] == pytest.approx(400 * factor, rel=0.06)


def test_estimate_recovers_from_a_sudden_change_of_distance(estimator):
    heights = estimate_heights(estimator, 6, lambda _: FULL_BODY.scale_by(0.5))
    assert heights[-1] == pytest.approx(200, rel=0.05)
