"""System identification of the gimbal and lens: offline calibration, and online refinement."""
