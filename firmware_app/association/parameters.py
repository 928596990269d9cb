"""The parameters of association. `python -m benchmarks.fit` writes the fitted ones."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from firmware_app.files import PACKAGE_DATA_DIRECTORY

SHIPPED_PATH = PACKAGE_DATA_DIRECTORY / "models/association.json"
Features = dict[str, float]


@dataclass(frozen=True)
class Parameters:
    """Lengths are in sides of the object's box. Fields with no default are fitted."""

    # Log-likelihood ratios are linear in named features:
    association_weights: Mapping[str, float]  # that a detection continues a track
    target_weights: Mapping[str, float]  # that a track is the target
    # The motion model:
    velocity_time_constant_s: float
    speed_sigma: float  # per second
    speed_sigma_ratio: float  # to the current speed
    size_diffusion: float  # variance per second
    lost_speed_sigma_ratio: float = 1.1  # a manoeuvre is often why a target was lost
    position_diffusion: float = 0.01  # allows for unmeasured camera motion
    # Measurement errors. A part, such as a face, says little about the box of its body.
    detection_sigma: float = 0.1
    filter_sigma: float = 0.015
    part_sigma: float = 0.3
    # The rate at which the correlation filter leaves its object, as a power of its two scores:
    drift_rate_hz: float = 0.03
    consistency_exponent: float = 6.0
    similarity_exponent: float = 2.0
    # In a crossing the filter may follow either object. These are added at full overlap:
    crossing_rate_hz: float = 3.0
    crossing_sigma: float = 0.2
    stray_odds: float = 4.0  # the association weight of a strayed filter with a detection
    miss_rate: float = 0.2  # of a track's prior, lost to a run that should have found it
    appearance_time_constant_s: float = 0.15
    commit_rate_hz: float = 1.4  # at which the prior moves to a confident track
    relighting_likelihood: float = 0.25  # of any appearance, for a lone track that continues
    unscored_similarity: float = 0.4  # assumed for a detection that the filter has not scored
    max_anomaly: float = 1.3  # a fall in colour similarity, over its usual shortfall
    refit_iou: float = 0.62  # of the filter's box with its detections
    # Whoever appears long after the target has left is far more often a stranger than in any
    # short clip. The weight `return` applies unless the similarity rises through its range.
    return_embedding_range: tuple[float, float] = (0.76, 0.83)
    return_colour_range: tuple[float, float] = (0.75, 0.87)
    # Thresholds on the confidence, which express the costs of errors:
    enter_confidence: float = 0.5
    recover_confidence: float = 0.38  # for a detected track, soon after the loss
    exit_confidence: float = 0.3
    learn_confidence: float = 0.85


@cache
def load_parameters(path: Path = SHIPPED_PATH) -> Parameters:
    return Parameters(**json.loads(path.read_bytes()))


def compute_logit(features: Features, weights: Mapping[str, float]) -> float:
    return sum(value * weights[name] for name, value in features.items())
