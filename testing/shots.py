"""The criterion for a well-framed shot."""

from firmware_app.geometry import Box

# The height of the box, as a multiple of the height of the view.
SHOT_HEIGHT_RANGES = {"full": (0.6, 0.95), "waist": (1.1, 2.2)}


def is_well_framed(box: Box, view: Box, shot: str) -> bool:
    """Whether `box` starts in the top quarter of `view`, is central, and has `shot`'s height."""
    x, y, w, h = box.to_relative(view)
    min_height, max_height = SHOT_HEIGHT_RANGES[shot]
    return 0 <= y <= 0.25 and 0.25 <= x + w / 2 <= 0.75 and min_height <= h <= max_height
