"""Formats scores as Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence

from firmware_app.evaluation.scores import Score
from firmware_app.evaluation.sequences import AnnotatedSequence

ScoresByTracker = Mapping[str, Sequence[Score]]  # for each tracker, a score for each sequence
_OTB_COLUMNS = "AUC", "Precision", "Success"
_STATUS_COLUMNS = "CPU ms", "Off, flagged", "On, flagged", "Detector", "Held", "Wrong"


def format_table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format a Markdown table with aligned columns."""
    lines = [heading, *rows]
    widths = [max(len(line[column]) for line in lines) for column in range(len(heading))]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _format_percentage(count: int, total: int) -> str:
    return f"{count / total:.1%}" if total else "-"


def _format_otb_metrics(score: Score) -> tuple[str, ...]:
    return f"{score.auc:.3f}", f"{100 * score.precision:.1f}", f"{100 * score.success:.1f}"


def _format_metrics(score: Score) -> tuple[str, ...]:
    runs = score.detector_runs
    return (
        *_format_otb_metrics(score),
        f"{score.cpu_ms:.2f}" if score.cpu_s else "-",
        _format_percentage(score.off_target_flagged, score.off_target),
        _format_percentage(score.on_target_flagged, score.on_target),
        _format_percentage(runs, score.frame_count) if runs else "-",
        f"{score.held_fraction:.3f}",
        f"{score.wrong_fraction:.3f}",
    )


def format_summary(results: ScoresByTracker) -> str:
    """Format one row for each tracker, with its mean over all sequences."""
    rows = [(name, *_format_metrics(Score.from_scores(scores))) for name, scores in results.items()]
    return format_table(("Tracker", *_OTB_COLUMNS, *_STATUS_COLUMNS), rows)


def format_groups(results: ScoresByTracker, title: str, groups: Mapping[str, Sequence[int]]) -> str:
    """Format one row for each of `groups`, which maps a name to sequence indices."""

    def format_cell(scores: Sequence[Score], indices: Sequence[int]) -> str:
        score = Score.from_scores([scores[index] for index in indices])
        otb = " / ".join(_format_otb_metrics(score))
        return f"{otb} / {score.held_fraction:.2f} / {score.wrong_fraction:.2f}"

    rows = [
        [group, *(format_cell(scores, indices) for scores in results.values())]
        for group, indices in groups.items()
    ]
    return format_table([f"{title} (AUC / precision / success / held / wrong)", *results], rows)


def group_by_attribute(sequences: Sequence[AnnotatedSequence]) -> dict[str, list[int]]:
    """Map each attribute, labelled with its count, to the indices of its sequences."""
    names = sorted({name for sequence in sequences for name in sequence.attributes})
    groups = {
        name: [i for i, each in enumerate(sequences) if name in each.attributes] for name in names
    }
    return {f"{name} ({len(indices)})": indices for name, indices in groups.items()}
