"""The plots of `eval`, `calibrate` and `replay`."""

import contextlib
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from firmware_app.errors import FollowcamError
from firmware_app.estimation.calibration.model_fit import AxisRecording
from firmware_app.estimation.calibration.result import Calibration
from firmware_app.evaluation.scores import DISTANCE_THRESHOLDS_PX, IOU_THRESHOLDS, Score
from firmware_app.files import escape_non_utf8, save_file, save_private_file
from firmware_app.gimbal.protocol import Command
from firmware_app.status import Status


@contextlib.contextmanager
def create_figure(
    path: Path,
    row_count: int,
    column_count: int,
    size_in: tuple[float, float],
    save: Callable[[Path, bytes], None] = save_file,
) -> Iterator[Any]:
    """Yield a grid of axes, `size_in` inches in all. Then add legends and save it to `path`."""
    figure = Figure(figsize=size_in, layout="constrained")
    file_format = path.suffix[1:].lower() or "png"
    if file_format not in figure.canvas.get_supported_filetypes():
        raise FollowcamError(f"Cannot draw a plot in {path}. End its name with .png, .svg or .pdf.")
    grid = figure.subplots(row_count, column_count)
    yield grid
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        if axes.get_legend_handles_labels()[0]:
            for text in axes.legend(fontsize="small").get_texts():
                text.set(text=escape_non_utf8(text.get_text()), parse_math=False)
    figure.savefig(buffer := io.BytesIO(), dpi=90, format=file_format)
    save(path, buffer.getvalue())


def plot_scores(path: Path, scores: Mapping[str, Score]) -> None:
    """Plot OTB's precision and success curves, ranked by AUC."""
    with create_figure(path, 1, 2, (11, 4.5)) as (precision, success):
        ranked = sorted(scores.items(), key=lambda item: -item[1].auc)
        for index, (name, score) in enumerate(ranked):
            line_style = "-" if index < 10 else "--"
            label = f"{name} [{score.precision:.3f}]"
            precision.plot(DISTANCE_THRESHOLDS_PX, score.precision_curve, line_style, label=label)
            label = f"{name} [{score.auc:.3f}]"
            success.plot(IOU_THRESHOLDS, score.success_curve, line_style, label=label)
        precision.set(
            title="Precision", xlabel="Centre error, px", ylabel="Fraction of frames", ylim=(0, 1)
        )
        success.set(title="Success", xlabel="Overlap", ylim=(0, 1))


def plot_calibration(
    path: Path, calibration: Calibration, recordings: Sequence[AxisRecording]
) -> None:
    """Plot each axis's measured and modelled angle, and its response to each command."""
    with create_figure(path, 2, 2, (11, 6), save_private_file) as grid:
        for name, axis, recording, (trace, curve) in zip(
            ("Pan", "Tilt"), calibration.axes, recordings, grid, strict=True
        ):
            model = axis.model
            time_s = recording.frame_times_s - recording.frame_times_s[0]
            modelled = model.simulate_angles(*recording[:3])
            trace.plot(time_s, np.nancumsum(recording.rotations_deg), label="measured")
            label = f"model, delay {model.delay_s * 1e3:.0f} ms"
            trace.plot(time_s, modelled - modelled[0], "--", label=label)
            trace.set(title=name, xlabel="Seconds", ylabel="Degrees")
            commands = np.arange(model.codes[-1] + 1) if model.codes else np.arange(-20.0, 21)
            curve.plot(commands, model.compute_demand(commands))
            curve.set(xlabel="Command", ylabel="Degrees per second" if model.codes else "Degrees")


def plot_timeline(
    path: Path, times_s: Sequence[float], rows: Sequence[tuple[Status, Command | None]]
) -> None:
    """Plot the state, confidence, pointing error and command of each replayed frame."""
    statuses = [status for status, _ in rows]
    missing = np.nan, np.nan
    errors_deg = np.array([status.actuator.error_deg or missing for status in statuses])
    commands = np.array([command[:2] if command else missing for _, command in rows])
    with create_figure(path, 4, 1, (11, 8)) as (state, confidence, error, command):
        state.step(times_s, [status.state for status in statuses], where="post")
        confidence.plot(times_s, [status.confidence for status in statuses])
        for index, name in enumerate(("pan", "tilt")):
            error.plot(times_s, errors_deg[:, index], label=name)
            command.step(times_s, commands[:, index], where="post", label=name)
        confidence.set(ylabel="Confidence")
        error.set(ylabel="Pointing error, degrees")
        command.set(ylabel="Command", xlabel="Seconds")
        for axes in (confidence, error, command):
            axes.sharex(state)
