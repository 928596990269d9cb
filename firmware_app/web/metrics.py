"""The status in Prometheus's text format."""

import math

from firmware_app.status import Status

_STATES = (
    "starting",
    "waiting",
    "acquiring",
    "tracking",
    "recovering",
    "searching",
    "calibrating",
    "blind",
)


def format_metrics(status: Status, encoded_count: int) -> str:
    error_deg = status.actuator.error_deg
    values = {
        "frames_total": status.frame_count,
        "dropped_frames_total": status.dropped_count,
        "encoded_frames_total": encoded_count,
        "frames_per_second": round(status.fps, 1),
        "confidence": round(status.confidence, 3),
        "pointing_error_degrees": error_deg and round(math.hypot(*error_deg), 2),
        "paused": status.is_paused,
        "faults": len(status.faults),
    }
    lines = ["# TYPE followcam_state gauge"]
    lines += [
        f'followcam_state{{state="{state}"}} {int(state == status.state)}' for state in _STATES
    ]
    lines.append("# TYPE followcam_detector_runs_total counter")
    lines += [
        f'followcam_detector_runs_total{{trigger="{trigger}"}} {float(count)}'
        for trigger, count in ({"acquire": 0} | dict(status.detector_run_counts)).items()
    ]
    for name, value in values.items():
        if value is not None:
            kind = "counter" if name.endswith("_total") else "gauge"
            lines += [f"# TYPE followcam_{name} {kind}", f"followcam_{name} {float(value)}"]
    return "\n".join(lines) + "\n"
