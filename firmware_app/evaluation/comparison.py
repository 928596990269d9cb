"""Scores several trackers on several sequences, and reports the results."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from tqdm import tqdm

from firmware_app.errors import FollowcamError
from firmware_app.evaluation.plans import RunVariant
from firmware_app.evaluation.plots import plot_scores
from firmware_app.evaluation.report import (
    ScoresByTracker,
    format_groups,
    format_summary,
    group_by_attribute,
)
from firmware_app.evaluation.runs import TrackerFactories, score_file, score_runs
from firmware_app.evaluation.scores import Score
from firmware_app.evaluation.sequences import AnnotatedSequence
from firmware_app.geometry import Box


def compare_trackers(
    factories: TrackerFactories,
    box_directories: Iterable[Path],
    sequences: list[AnnotatedSequence],
    variants: Iterable[RunVariant],
) -> ScoresByTracker:
    """Score each tracker, and each directory of precomputed boxes, on every sequence."""
    results: dict[str, list[Score]] = defaultdict(list)
    for directory in box_directories:
        name = directory.resolve().name
        results[str(directory) if name in (*results, *factories) else name] = [
            score_file(directory, s) for s in sequences
        ]
    # An untimed warm-up, so that loading compiled code is not counted.
    noise = np.random.default_rng(0).integers(0, 255, (120, 160, 3), np.uint8)
    for tracker in (factory() for factory in factories.values()):
        tracker.init(noise, Box(50, 40, 40, 40))
        for index in range(1, 4):
            tracker.update(noise, index / 30)
    frame_count = sum(len(each.ground_truth) for each in sequences)
    with tqdm(total=frame_count, unit="frame", disable=None, leave=False) as progress:
        for sequence in sequences if factories else ():
            progress.set_description(sequence.name)
            try:
                scores = score_runs(factories, sequence, variants)
            except FollowcamError as error:
                raise FollowcamError(f"{sequence.name}: {error}") from None
            for name, score in scores.items():
                results[name].append(score)
            progress.update(len(sequence.ground_truth))
    return results


def report_results(
    results: ScoresByTracker, sequences: list[AnnotatedSequence], per_sequence: bool, plot: Path
) -> str:
    """Save the precision and success plots to `plot`, and return the Markdown tables."""
    tables = [format_summary(results)]
    if groups := group_by_attribute(sequences):
        tables.append(format_groups(results, "Attribute", groups))
    if per_sequence:
        names = [sequence.name for sequence in sequences]
        groups = {name: [i for i, n in enumerate(names) if n == name] for name in names}
        tables.append(format_groups(results, "Sequence", groups))
    plot_scores(plot, {name: Score.from_scores(scores) for name, scores in results.items()})
    return "\n\n".join([*tables, f"The plots are in {plot}."])
