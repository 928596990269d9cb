"""Measures the camera's rotation from the optical flow of the background."""

from collections.abc import Iterator

import numpy as np

from firmware_app.estimation.lens import Lens, Rotation
from firmware_app.estimation.odometry.registration import (
    RegistrationResult,
    Thumbnail,
    estimate_shift_px,
    register_images,
)
from firmware_app.geometry import Box, Floats, Image, get_image_size

_GRID = (np.mgrid[:9, :7].reshape(2, -1).T + 0.8) / (9.6, 7.6)  # in fractions of the image


class VisualOdometry:
    """Registers each frame against the previous one, on a grid of points outside the subject.

    If `is_exhaustive`, every failed registration is retried from a phase correlation.
    """

    def __init__(self, is_exhaustive: bool = False) -> None:
        self._is_exhaustive = is_exhaustive
        self.thumbnail: Thumbnail | None = None  # of the latest frame
        self.registration = RegistrationResult()

    def measure_rotation(
        self,
        frame: Image,
        lens: Lens,
        subject: Box | None,
        predicted: Rotation,
        is_prediction_trusted: bool = False,
    ) -> Rotation | None:
        """The rotation since the previous frame, or None if the background does not show it.

        If `is_prediction_trusted`, `predicted` also separates the background from a crowd.
        """
        previous = self.thumbnail
        current = Thumbnail.from_frame(frame, lens, subject)
        self.thumbnail = current
        self.registration = RegistrationResult()
        if not previous or previous.grey.shape != current.grey.shape:
            return None
        points = _GRID * get_image_size(current.grey)
        prior = predicted if is_prediction_trusted else None
        predicted_px = np.radians([-predicted.right_deg, predicted.up_deg]) * current.lens.focal_px
        for shift_px in self._generate_initial_shifts(previous.grey, current.grey, predicted_px):
            self.registration = register_images(
                previous.grey, current, points, shift_px, prior, predicted.zoom
            )
            if self.registration.rotation:
                break
        return self.registration.rotation

    def _generate_initial_shifts(
        self, before: Image, after: Image, predicted_px: Floats
    ) -> Iterator[Floats]:
        """The prediction extends the range in a fast rotation, but the gimbal may have stalled."""
        yield predicted_px
        if is_large := np.abs(predicted_px).max() > 4:
            yield 0 * predicted_px
        if is_large or self._is_exhaustive:
            yield estimate_shift_px(before, after)
