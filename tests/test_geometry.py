import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firmware_app.estimation.lens import Lens, Rotation
from firmware_app.geometry import Box

seeded = settings(derandomize=True, deadline=None, database=None)
boxes = st.builds(Box, st.floats(-50, 50), st.floats(-50, 50), st.floats(1, 80), st.floats(1, 80))


def test_iou_matches_known_values():
    assert Box(0, 0, 10, 10).iou(Box(5, 0, 10, 10)) == pytest.approx(1 / 3)
    assert Box(0, 0, 10, 10).iou(Box(10, 10, 5, 5)) == 0


@seeded
@given(boxes, boxes)
def test_iou_is_symmetric_and_in_the_unit_interval(a, b):
    assert a.iou(b) == pytest.approx(b.iou(a))
    assert 0 <= a.iou(b) <= 1 + 1e-9
    assert a.iou(a) == pytest.approx(1)


@seeded
@given(st.floats(0, 640), st.floats(0, 480), st.floats(5, 120))
def test_pixel_to_angle_round_trip(x, y, hfov_deg):
    lens = Lens.from_hfov(640, 480, hfov_deg)
    assert lens.to_point(lens.to_angles((x, y))) == pytest.approx((x, y), abs=1e-6)


def test_right_and_up_are_positive():
    lens = Lens.from_hfov(640, 480, 90)
    assert lens.to_angles((640, 240)) == pytest.approx((45, 0))
    assert lens.to_angles((320, -80)) == pytest.approx((0, 45))
    assert lens.compute_transform((320, 240), Rotation(45, 0)).shift_px == pytest.approx((-320, 0))


@seeded
@given(boxes, boxes)
def test_relative_box_round_trip(inner, outer):
    assert inner.to_relative(outer).to_absolute(outer) == pytest.approx(inner, abs=1e-9)
