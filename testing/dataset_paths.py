"""The location of the research data sets. docs/code.md says how to get them."""

import os
from pathlib import Path

SHARED_DIRECTORY = Path(
    os.environ.get("FOLLOWCAM_SHARED") or Path(__file__).resolve().parents[2] / "shared"
)
