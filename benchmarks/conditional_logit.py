"""Fits the weights of a choice among alternatives, of which none need be correct."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from firmware_app.geometry import Floats

_LABEL_NOISE = 0.01  # bounds the influence of a mislabelled group
# `offset` is in log odds already, and no clip has as many strangers as `return` allows for.
_FIXED_NAMES = "offset", "return"


class Choices(NamedTuple):
    """One row for each alternative. A group's null alternative has a logit of 0, and no row."""

    features: Floats
    is_correct: Floats
    group_indices: Floats
    group_weights: Floats

    @classmethod
    def from_groups(cls, groups: Sequence[tuple], names: Sequence[str]) -> "Choices":
        """Each group is a weight, and a list of (features, is_correct)."""
        rows = [(index, *each) for index, (_, group) in enumerate(groups) for each in group]
        features = [[row[1].get(name, 0.0) for name in names] for row in rows]
        return cls(
            np.array(features, np.float32).reshape(-1, len(names)),
            np.array([row[2] for row in rows], bool),
            np.array([row[0] for row in rows], int),
            np.array([weight for weight, _ in groups]),
        )

    @classmethod
    def concatenate(cls, parts: Sequence["Choices"]) -> "Choices":
        starts = np.cumsum([0, *(len(each.group_weights) for each in parts)])
        shifted = (
            each._replace(group_indices=each.group_indices + start)
            for each, start in zip(parts, starts, strict=False)
        )
        return cls(*map(np.concatenate, zip(*shifted, strict=True)))


def fit_weights(choices: Choices, prior: Mapping[str, float], precision: float) -> dict[str, float]:
    """Maximize the posterior by Newton's method, under a Gaussian with the mean `prior`.

    `precision` applies to each weight times the greatest typical value of its feature.
    """
    x, is_correct, indices, group_weights = choices
    x = x.astype(float)
    ridge = precision * np.percentile(np.abs(x), 99.5, axis=0).clip(0.05) ** 2
    ridge[[name in _FIXED_NAMES for name in prior]] = 1e12
    sum_groups = partial(np.bincount, indices, minlength=len(group_weights))
    weights = mean = np.array(list(prior.values()))
    for _ in range(15):
        odds = np.exp((x @ weights).clip(-30, 30))
        total, correct = 1 + sum_groups(odds), sum_groups(odds * is_correct)
        correct += correct == 0
        p, q = odds / total[indices], odds * is_correct / correct[indices]
        inlier_weights = group_weights / (1 + _LABEL_NOISE * total / correct)
        gradient = x.T @ (inlier_weights[indices] * (q - p)) - ridge * (weights - mean)
        means = np.transpose([sum_groups(p * column) for column in x.T])
        hessian = (x.T * (inlier_weights[indices] * p)) @ x - (means.T * inlier_weights) @ means
        weights = weights + 0.7 * np.linalg.solve(hessian + np.diag(ridge), gradient)
    return dict(zip(prior, (weights.round(3) + 0).tolist(), strict=True))
