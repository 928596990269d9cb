"""The recursive Bayesian estimate of which track is the target, or that none is.

A track is the target in one of two ways. It continues the target's track, with a prior that moves
between tracks by their association probabilities. Or the target was lost, and entered with it.
Either is weighted by a likelihood ratio, which each measurement replaces and never multiplies.
Successive views of one track are not independent, so its appearance counts once.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from firmware_app.association.parameters import Features, compute_logit
from firmware_app.association.tracks import ObjectTrack

_MIN_PRIOR = 0.01
_MIN_EXCLUDED_ODDS = 1e-3  # a less probable track is not worth a zone lookup


@dataclass
class Hypothesis:
    """That one track is the target."""

    prior: float = 0.0  # that it continues the target's track
    entry: Features = field(default_factory=dict)  # where and when its present object appeared
    appearance: Features = field(default_factory=dict)  # running means of similarities
    reid: Features = field(default_factory=dict)  # the same for embeddings
    reid_weight: float = 0.0  # from 0 to 1, how far `reid` describes its present object
    embedded_s: float = -math.inf
    detected: tuple[float, Features, float] | None = None  # prior, entry and reid_weight then
    continuation_offset: float = 0.0  # added to the log odds of a continuation
    background: float = 0.0  # its resemblance to the background
    alternatives: list[Features] = field(default_factory=list)  # entry, and any continuation
    odds: float = 0.0  # against the target being on no track
    probability: float = 0.0

    def save_detected(self) -> None:
        self.detected = self.prior, self.entry, self.reid_weight


def blend_features(mean: Features, sample: Features, rate: float) -> Features:
    return {
        name: value + (1 - rate) * (mean.get(name, value) - value) for name, value in sample.items()
    }


def mix_features(
    first: Features, second: Features, probability: float, weights: Mapping[str, float]
) -> Features:
    """Features with the odds of a mixture, in which `second` has this prior `probability`."""
    if not first or probability > 1 - 1e-6:
        return second
    logits = compute_logit(first, weights), compute_logit(second, weights)
    odds = (1 - probability) * math.exp(logits[0]), probability * math.exp(logits[1])
    rate = odds[1] / sum(odds)
    mixed = blend_features(first, second, rate)
    mixed["offset"] += math.log(sum(odds)) - (1 - rate) * logits[0] - rate * logits[1]
    return mixed


class TargetPosterior(defaultdict[ObjectTrack, Hypothesis]):
    """A hypothesis for each track that may be the target."""

    def __init__(self, *_: object) -> None:
        super().__init__(Hypothesis)

    def restore_detected(
        self, track: ObjectTrack, fraction: float, weights: Mapping[str, float]
    ) -> None:
        """A detection has refuted this `fraction` of the doubt since the track's previous one."""
        if (each := self.get(track)) is None or each.detected is None:
            return
        prior, entry, reid_weight = each.detected
        lost_prior = 1 - sum(other.prior for other in self.values())  # the rest is another track's
        each.prior += fraction * max(min(prior - each.prior, lost_prior), 0)
        each.reid_weight += fraction * max(reid_weight - each.reid_weight, 0)
        each.entry = mix_features(each.entry, entry, fraction, weights)

    def list_duplicates(self) -> list[ObjectTrack]:
        """The tracks that may well be the target, and were never detected beside it."""
        return [
            track
            for track, each in self.items()
            if each.probability > 0.15 and each.entry.get("exclusion", 0) < 0.1
        ]

    def move_priors(self, flows: dict[ObjectTrack, dict[ObjectTrack, float]]) -> None:
        """Replace the prior of each track in `flows` by those fractions of its sources'."""
        before = {track: each.prior for track, each in self.items()}
        for track, prior in before.items():
            self[track].prior = prior * (1 - sum(each.get(track, 0) for each in flows.values()))
        for track, sources in flows.items():
            self[track].prior = sum(p * before.get(source, 0) for source, p in sources.items())

    def update_probabilities(
        self,
        features: dict[ObjectTrack, tuple[Features, Features]],
        weights: Mapping[str, float],
        is_excluded: Callable[[ObjectTrack], bool] = lambda _: False,
    ) -> None:
        """`features` has those of each track's likelihood ratio, and those that an entry adds."""
        lost_prior = max(1 - sum(each.prior for each in self.values()), _MIN_PRIOR)
        for track, (shared, entry) in features.items():
            each = self[track]
            each.alternatives = [shared | entry | {"log_novelty": math.log(1.01 - each.prior)}]
            if each.prior > _MIN_PRIOR:
                log_prior = math.log(each.prior / lost_prior)
                continuation = {"log_prior": log_prior, "offset": each.continuation_offset}
                each.alternatives.append(shared | continuation)
            each.odds = sum(math.exp(compute_logit(f, weights)) for f in each.alternatives)
        odds = {
            track: 0.0 if each.odds > _MIN_EXCLUDED_ODDS and is_excluded(track) else each.odds
            for track, each in self.items()
        }
        total = 1 + sum(odds.values())
        for track, each in self.items():
            each.probability = odds[track] / total

    def commit_evidence(self, track: ObjectTrack, rate: float) -> None:
        """Move the prior towards `track`, whose evidence is spent once the gallery learns it."""
        for each in self.values():
            each.prior *= 1 - rate
        self[track].prior += rate
