"""Fits the motion predictor's prior to real paths: per fold to evaluate, and on both to ship."""

import json
from pathlib import Path

import numpy as np

from benchmarks.folds import OTHER_FOLD
from benchmarks.real_paths import RealPath, load_real_paths
from firmware_app.control.motion_predictor import (
    DEFAULT_PRIOR_PATH,
    HISTORY_TIMES_S,
    HORIZONS_S,
    STEP_COUNT,
    STEP_S,
    PredictorPrior,
    compute_level_weights,
    compute_sample_weight,
)
from testing.trajectories import create_dashes

_AUGMENTATION_COUNT = 12
_AUGMENTATION_S = 12.0
_SPRINTS_PER_PATH = 3  # since few real paths start from rest and stop


def get_prior_path(fold: str) -> Path:
    return Path(__file__).with_name("forecasts") / f"{fold}.json"


def load_held_out_prior(fold: str) -> PredictorPrior:
    """The prior for evaluating on `fold`, which was fitted on the other."""
    return PredictorPrior.from_file(get_prior_path(OTHER_FOLD[fold]))


def _generate_noise_deg(times_s: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """White noise for the tracker's jitter, plus sinusoids for the body's sway within its box."""
    rates = rng.uniform(1, 16, 12)
    phases = rng.uniform(0, 7, 12)
    sway = np.sin(times_s[:, None] * rates + phases) @ (1 / np.sqrt(3 * rates))
    return rng.uniform(0.02, 0.15) * sway + rng.normal(0, rng.uniform(0.02, 0.08), len(times_s))


def _generate_samples(path: RealPath, rng: np.random.Generator):
    """Past steps and true future moves of `path`, at a random speed, scale and frame rate."""
    times_s = np.arange(0, _AUGMENTATION_S, 1 / rng.choice([10, 15, 20, 30, 30, 30, 30]))
    start_s = rng.uniform(0, 60)
    speed_factor = rng.uniform(0.7, 1.2)
    scale = np.exp(rng.uniform(-1, 0.5))
    fine_s = np.arange(0, _AUGMENTATION_S + 2, 1 / 60)
    for angles in scale * np.transpose(
        [path(start_s + speed_factor * each) for each in fine_s.tolist()]
    ):
        # Add drift: a labelled subject stays inside the image, but a gimbal's need not.
        angles += fine_s * rng.normal(0, 15) * (rng.random() < 0.25)
        observed = np.interp(times_s, fine_s, angles) + _generate_noise_deg(times_s, rng)
        for now_s in times_s[times_s > STEP_COUNT * STEP_S][::3]:
            past = np.interp(now_s + HISTORY_TIMES_S, times_s, observed)
            yield np.diff(past), np.interp(now_s + HORIZONS_S, fine_s, angles) - past[-1]


def fit_prior(paths: list[RealPath], output_path: Path) -> None:
    rng = np.random.default_rng(0)
    sprints = [
        create_dashes(seed, rng.uniform(15, 70)) for seed in range(_SPRINTS_PER_PATH * len(paths))
    ]
    samples = [
        each
        for path in paths * _AUGMENTATION_COUNT + sprints
        for each in _generate_samples(path, rng)
    ]
    steps, moves = map(np.array, zip(*samples, strict=True))
    level_weights = np.array([compute_level_weights(each) for each in steps])
    weights = (
        level_weights
        / level_weights.sum(axis=0)
        * np.array([[compute_sample_weight(each)] for each in steps])
    )
    prior = {
        name: [
            [[float(f"{v:.6g}") for v in row] for row in (steps.T * w) @ other] for w in weights.T
        ]
        for name, other in (("steps", steps), ("moves", moves))
    }
    output_path.write_text(json.dumps(prior, separators=(",", ":")) + "\n")


def main() -> None:
    for fold in "ab":
        fit_prior([path for path in load_real_paths() if path.fold == fold], get_prior_path(fold))
    fit_prior(load_real_paths(), DEFAULT_PRIOR_PATH)


if __name__ == "__main__":
    main()
