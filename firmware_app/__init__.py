"""followcam: makes a camera follow one chosen subject."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from firmware_app.service.api import Follower
    from firmware_app.tracking.tracker import Tracker

__all__ = ["Follower", "Tracker"]

# onnxruntime reads this on import. Without it, onnxruntime sends telemetry.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `followcam stop` does not wait for OpenCV and numba.
    if name == "Tracker":
        from firmware_app.tracking.tracker import Tracker

        return Tracker
    if name == "Follower":
        from firmware_app.service.api import Follower

        return Follower
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
