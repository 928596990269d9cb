"""The Kalman filter and data association."""

import itertools
import math

import numpy as np
import pytest

from firmware_app.association.frames import RegisteredFrame
from firmware_app.association.kalman import KalmanState
from firmware_app.association.parameters import load_parameters
from firmware_app.association.scheduler import create_request
from firmware_app.association.tracks import TrackSet, compute_marginals
from firmware_app.detection.decode import Detection
from firmware_app.geometry import ImageTransform
from testing.scenario import LEFT, RIGHT, SUBJECT
from testing.scenes import draw_frame

PARAMETERS = load_parameters()
SHAPES = list(itertools.product(range(1, 5), repeat=2))


def enumerate_marginals(weights):
    """Sum over every one-to-one assignment. Column -1 leaves a row unassigned."""
    marginals, total = np.zeros_like(weights), 0.0
    for columns in itertools.product(range(-1, weights.shape[1]), repeat=len(weights)):
        pairs = [(row, column) for row, column in enumerate(columns) if column >= 0]
        if len({column for _, column in pairs}) == len(pairs):
            weight = math.prod(weights[pair] for pair in pairs)
            total += weight
            for pair in pairs:
                marginals[pair] += weight
    return marginals / total


def test_marginals_are_exact_without_cycles():
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        weights = np.exp(rng.uniform(-5, 5, shape))
        if min(shape) > 1:
            weights *= np.eye(*shape) + np.eye(*shape, k=1)  # a chain
        assert compute_marginals(weights) == pytest.approx(enumerate_marginals(weights), abs=1e-9)


def test_marginals_approximate_enumeration_with_cycles():
    rng = np.random.default_rng(0)
    errors = []
    for shape in SHAPES * 5:
        weights = np.exp(rng.uniform(-5, 5, shape))
        marginals = compute_marginals(weights)
        assert marginals.min() >= 0
        assert marginals.sum(axis=1).max() <= 1
        errors.append(np.abs(marginals - enumerate_marginals(weights)).max())
    assert np.mean(errors) < 0.1


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0)])
def test_marginals_of_an_empty_matrix_are_empty(shape):
    assert compute_marginals(np.zeros(shape)).shape == shape


def test_covariance_stays_positive_definite():
    rng = np.random.default_rng(0)
    state = KalmanState(LEFT, 0.0)
    for _ in range(500):
        predicted = state.predict(state.time_s + 10 ** rng.uniform(-4, 2), PARAMETERS)
        box = predicted.box.translate_by(*rng.normal(0, 10, 2))
        state = predicted.update(box, 10 ** rng.uniform(-2, 0))
        for each in (predicted, state):
            assert min(each.position_variance, each.size_variance) > 0
            assert each.position_variance * each.velocity_variance > each.covariance**2


@pytest.mark.parametrize("velocity", [0j, 80 - 30j])
@pytest.mark.parametrize("middle_s", [0.01, 0.7, 2.9])
def test_prediction_in_two_steps_equals_one(velocity, middle_s):
    state = KalmanState(LEFT, 0.0, velocity, covariance=0.05)
    expected = state.predict(3.0, PARAMETERS)
    actual = state.predict(middle_s, PARAMETERS).predict(3.0, PARAMETERS)
    assert actual.box == pytest.approx(expected.box)
    assert actual.velocity == pytest.approx(expected.velocity)
    assert actual.size_variance == pytest.approx(expected.size_variance)
    if not velocity:  # otherwise the process noise depends on the speed at each step's start
        assert actual[3:] == pytest.approx(expected[3:])


def test_moving_box_is_predicted_ahead_with_more_uncertainty():
    moving = stationary = KalmanState(LEFT, 0.0)
    for index in range(1, 61):
        moving = moving.predict(index / 30, PARAMETERS).update(
            LEFT.translate_by(5 * index, 0), 0.03
        )
        stationary = stationary.predict(index / 30, PARAMETERS).update(LEFT, 0.03)
    assert moving.velocity == pytest.approx(150, rel=0.2)
    assert moving.predict(2.5, PARAMETERS).box.x > moving.box.x + 40
    assert (
        moving.predict(3, PARAMETERS).position_variance
        > stationary.predict(3, PARAMETERS).position_variance
        > stationary.position_variance
    )


def test_track_ids_are_kept_under_camera_rotation():
    """The figures are identical, and each step moves one to where the other was in the image."""
    tracks = TrackSet(PARAMETERS)
    for step in range(3):
        boxes = [RIGHT.translate_by(-120 * (step + index), 0) for index in range(2)]
        image = draw_frame(*((SUBJECT, box) for box in boxes))
        frame = RegisteredFrame(image, 0.2 * step, ImageTransform((-120 * step, 0)))
        detections = [Detection("person", 0.9, box) for box in boxes]
        run = tracks.update_tracks(frame, create_request(frame, "periodic"), detections, {})
        ids = {each.detection.box: track.id for track, each in run.assignments.items()}
        assert [ids[box] for box in boxes] == [1, 2]
    assert [each.state.velocity for each in tracks.tracks] == [0, 0]
