"""The target's posterior and gallery."""

import math

import numpy as np
import pytest

from firmware_app.association.descriptor import compute_descriptor
from firmware_app.association.frames import RegisteredFrame
from firmware_app.association.gallery import Gallery
from firmware_app.association.kalman import KalmanState
from firmware_app.association.parameters import compute_logit
from firmware_app.association.posterior import TargetPosterior, blend_features, mix_features
from firmware_app.association.tracks import ObjectTrack
from testing.scenario import DISTRACTOR, LEFT, SUBJECT
from testing.scenes import draw_frame, draw_sprite

TRACKS = [ObjectTrack(index, KalmanState(LEFT, 0.0), LEFT) for index in range(4)]


WEIGHTS = {"colour": 10, "entry": -3, "log_prior": 1, "log_novelty": 0, "offset": 1}


def test_priors_and_probabilities_never_sum_to_over_one():
    rng = np.random.default_rng(0)
    posterior = TargetPosterior()
    for _ in range(200):
        posterior.commit_evidence(rng.choice(TRACKS), 0.3 * rng.random())
        fractions = rng.dirichlet(np.ones(5), 4).T  # by destination, then by source
        posterior.move_priors(
            {t: dict(zip(TRACKS, fractions[t.id], strict=True)) for t in rng.choice(TRACKS, 2)}
        )
        features = {t: ({"colour": rng.uniform(-1, 1)}, {"entry": 1.0}) for t in posterior}
        posterior.update_probabilities(features, WEIGHTS)
        for values in np.transpose([(each.prior, each.probability) for each in posterior.values()]):
            assert values.min() >= 0
            assert values.sum() < 1


def test_prior_follows_the_association_probabilities():
    posterior = TargetPosterior()
    posterior.commit_evidence(TRACKS[0], 1.0)
    posterior.move_priors({TRACKS[1]: {TRACKS[0]: 0.6, TRACKS[1]: 0.4}})
    assert [posterior[each].prior for each in TRACKS[:2]] == pytest.approx([0.4, 0.6])


def test_repeated_appearance_evidence_counts_once():
    posterior, track = TargetPosterior(), TRACKS[0]
    hypothesis = posterior[track]
    for _ in range(50):
        posterior.move_priors({track: {track: 1.0}})
        hypothesis.appearance = blend_features(hypothesis.appearance, {"colour": 0.2}, 0.5)
        posterior.update_probabilities({track: (hypothesis.appearance, {"entry": 1.0})}, WEIGHTS)
        assert hypothesis.probability == pytest.approx(1 / (1 + np.e))


def create_frame(sprite, time_s=0.0):
    return RegisteredFrame(draw_frame((sprite, LEFT)), time_s)


def create_gallery():
    frame = create_frame(SUBJECT)
    return Gallery([compute_descriptor(frame.image, LEFT)], [], frame.illumination)


def create_embeddings(count):
    vectors = np.random.default_rng(0).normal(size=(count, 512))
    return list(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def test_descriptors_are_bounded_and_the_first_is_retained():
    gallery = create_gallery()
    first = gallery.descriptors[0]
    for time_s, shirt in enumerate(np.random.default_rng(0).integers(0, 256, (30, 3)).tolist()):
        gallery.add_descriptor(create_frame(draw_sprite(shirt), time_s), LEFT)
    assert len(gallery.descriptors) == 12
    assert gallery.descriptors[0] is first


def test_embeddings_are_bounded_and_duplicates_are_evicted_first():
    gallery, embeddings = create_gallery(), create_embeddings(5)
    for time_s, embedding in enumerate(embeddings + embeddings[-1:] * 30):
        gallery.add_embedding(embedding, time_s)
    assert len(gallery.embeddings) == 12
    assert np.array_equal(gallery.embeddings[:5], embeddings)


def test_only_the_latest_distractors_are_retained():
    gallery, embeddings = create_gallery(), create_embeddings(41)
    gallery.add_embedding(embeddings.pop(), 0.0)
    for track_id, embedding in enumerate(embeddings):
        gallery.add_distractor(track_id, gallery.descriptors[0].colour, embedding)
    is_retained = [gallery.compare_embedding(e)["embedding_margin"] < -0.35 for e in embeddings]
    assert is_retained == [False] * 24 + [True] * 16


def test_discarded_sample_does_not_join_the_gallery():
    gallery = create_gallery()
    gallery.add_descriptor(create_frame(DISTRACTOR, 1.0), LEFT)
    gallery.discard_pending()
    gallery.add_descriptor(create_frame(SUBJECT, 2.0), LEFT)
    assert len(gallery.descriptors) == 1


@pytest.mark.parametrize(("other_prior", "expected"), [(0.0, 0.9), (0.7, 0.3)])
def test_detection_restores_only_the_prior_that_no_other_track_holds(other_prior, expected):
    posterior = TargetPosterior()
    posterior[TRACKS[0]].prior = 0.9
    posterior[TRACKS[0]].save_detected()
    posterior[TRACKS[0]].prior, posterior[TRACKS[1]].prior = 0.1, other_prior
    posterior.restore_detected(TRACKS[0], 1.0, {})
    assert posterior[TRACKS[0]].prior == pytest.approx(expected)


@pytest.mark.parametrize("probability", [0.0, 0.01, 0.5, 1.0])
def test_mixed_features_have_the_odds_of_the_mixture(probability):
    weights = {"distance": -2.0, "offset": 1.0}
    near, far = {"distance": 0.5, "offset": 0.0}, {"distance": 4.0, "offset": 0.0}
    odds = math.exp(compute_logit(mix_features(near, far, probability, weights), weights))
    assert odds == pytest.approx((1 - probability) * math.exp(-1) + probability * math.exp(-8))
