"""The timestamp filter and the motion predictor."""

import math

import numpy as np
import pytest

from firmware_app.control.motion_predictor import REFERENCE_FOV_DEG, MotionPredictor
from firmware_app.estimation.odometry.timestamp_filter import TimestampFilter


def filter_timestamps(timestamps_s):
    timestamp_filter = TimestampFilter()
    return np.array([timestamp_filter.filter_timestamp(time_s) for time_s in timestamps_s.tolist()])


@pytest.mark.parametrize("fps", [10, 29.97, 50])
def test_timestamp_jitter_is_removed_despite_dropped_frames(fps):
    rng = np.random.default_rng(0)
    capture_times_s = np.flatnonzero(rng.random(1500) > 0.05) / fps
    errors_s = (
        filter_timestamps(capture_times_s + rng.normal(0, 0.003, len(capture_times_s)))
        - capture_times_s
    )
    assert errors_s[100:].std() < 0.001


@pytest.mark.parametrize("seed", range(10))
def test_filtered_timestamps_are_monotonic_and_near_the_input(seed):
    rng = np.random.default_rng(seed)
    periods_s = rng.choice([1 / 60, 1 / 30, 1 / 15], 12).repeat(80)
    gaps_s = periods_s * rng.choice([1, 2, 0.1, 100], len(periods_s), p=[0.9, 0.06, 0.03, 0.01])
    timestamps_s = np.cumsum(gaps_s)
    filtered_s = filter_timestamps(timestamps_s)
    assert np.diff(filtered_s).min() > 0
    assert np.abs(filtered_s - timestamps_s).max() < 1 / 15


def test_aperiodic_timestamps_are_unchanged():
    timestamps_s = np.cumsum(np.random.default_rng(0).uniform(0.02, 0.08, 1000))
    assert np.median(np.abs(filter_timestamps(timestamps_s) - timestamps_s)) == 0


def predict_angles(path, duration_s, horizon_s=0.2):
    predictor = MotionPredictor(0.003)
    times_s = np.arange(0, duration_s, 1 / 30)
    history = np.array([(time_s, path(time_s)) for time_s in times_s.tolist()])
    forecasts = (
        predictor.update(history[: n + 1], REFERENCE_FOV_DEG, horizon_s)
        for n in range(len(history))
    )
    angles = [forecast.motion[0] for forecast in forecasts]
    return times_s + horizon_s, np.array(angles)


def test_periodic_motion_is_learned():
    times_s, angles = predict_angles(lambda time_s: 8 * math.sin(5 * time_s), 15)
    errors = np.abs(angles - 8 * np.sin(5 * times_s))
    assert errors[-90:].max() < 0.5 < errors[20:40].max()


@pytest.mark.parametrize("speed_deg_s", [0, 3, -30])
def test_constant_speed_is_predicted_within_a_second(speed_deg_s):
    times_s, angles = predict_angles(lambda time_s: speed_deg_s * time_s, 5)
    assert np.abs(angles - speed_deg_s * times_s)[30:].max() < 0.6


def test_strong_jitter_of_a_stationary_subject_is_amplified_less_than_threefold():
    rng = np.random.default_rng(0)
    _, angles = predict_angles(lambda _: rng.normal(0, 0.2), 5)
    assert angles[15:].std() < 3 * 0.2
