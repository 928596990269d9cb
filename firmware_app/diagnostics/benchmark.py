"""`followcam benchmark`: which recipes this machine can run, and at what camera size."""

import os
import platform
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from firmware_app.diagnostics.workloads import (
    CAMERA_SIZES_PX,
    FULL_RATE_FPS,
    RECIPES,
    STAGES,
    StageTimes,
    Workload,
    estimate_fps,
    measure_detection_s,
    measure_stages,
)
from firmware_app.evaluation.report import format_table
from firmware_app.service.detector_loading import load_detector
from firmware_app.settings import Settings

_LIBRARIES = "numpy", "numba", "av", "onnxruntime"
_CPU_INFO_PATH = Path("/proc/cpuinfo")


def _count_cores() -> int:
    return len(os.sched_getaffinity(0))


def _describe_processor() -> str:
    """A Pi names its board under `Model`, and a PC its processor under `model name`."""
    rows = (line.partition(":") for line in _CPU_INFO_PATH.read_text().splitlines())
    fields = {key.strip(): value.strip() for key, _, value in rows}
    name = fields.get("Model") or fields.get("model name") or "unnamed processor"
    return f"{name}, {platform.machine()}, {_count_cores()} cores"


def _measure_sizes(
    workload: Workload, detection_s: float
) -> Iterator[tuple[tuple[int, int], StageTimes, float]]:
    """Yield each camera size with its times and frame rate, until one runs at full rate."""
    for size_px in CAMERA_SIZES_PX:
        times_s = measure_stages(workload, size_px, detection_s)
        fps = estimate_fps(times_s, _count_cores())
        yield size_px, times_s, fps
        if fps >= FULL_RATE_FPS:
            return


def choose_camera_size(workload: Workload) -> tuple[int, int]:
    """The largest size that runs at full rate, or else the smallest."""
    detector = load_detector(Settings())
    *_, last = _measure_sizes(workload, measure_detection_s(detector) if detector else 0.0)
    return last[0]


def generate_report() -> Iterator[str]:
    """Yield a Markdown report in parts. It has no host name, path or address."""
    libraries = ", ".join(f"{name} {version(name)}" for name in _LIBRARIES)
    yield f"- followcam {version('followcam')}, Python {platform.python_version()}, {libraries}"
    yield f"- {_describe_processor()}"
    detection_s = 0.0
    if detector := load_detector(Settings()):
        detection_s = measure_detection_s(detector)
        yield f"- {detector.description}: {1e3 * detection_s:.0f} ms for a whole frame"
    else:
        yield "- No detector has been built, so its time is left out"
    rows, verdicts = [], []
    for name, workload in RECIPES.items():
        for (width_px, height_px), times_s, fps in _measure_sizes(workload, detection_s):
            size = f"{width_px}x{height_px}"
            cells = (
                f"{1e3 * times_s[stage]:.1f}" if times_s.get(stage) else "-" for stage in STAGES
            )
            rows.append([name, size, *cells, f"{fps:.0f}"])
        verdicts.append(
            f"- The {name} recipe fits at {size}."
            if fps >= FULL_RATE_FPS
            else f"- The {name} recipe does not fit: expect {fps:.0f} frames a second at {size}."
        )
    heading = ["Recipe", "Camera", *(f"{stage}, ms" for stage in STAGES), "Frames a second"]
    yield f"\n{format_table(heading, rows)}\n"
    yield from verdicts
    yield f"\nThe rates are estimates from drawn frames. A recipe fits at {FULL_RATE_FPS} or more."
