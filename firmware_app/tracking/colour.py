"""Target and background colour histograms, as in Staple (Bertinetto et al., 2016).

The model ignores spatial layout, so it is robust to deformation and rotation.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from firmware_app.compiled import compile_kernel
from firmware_app.geometry import Box, Floats, Image

_SHIFT = 4  # leaves 16 levels a channel
_BIN_COUNT = (256 >> _SHIFT) ** 3
_TARGET_LIKELIHOOD = 0.36
_EXTENT_RADIUS = 1.6  # in half box sizes
f32 = np.float32


@dataclass(frozen=True)
class ColourModel:
    """Parameters of the colour model, and its operations on an image of histogram bins."""

    weight: float  # of the colour score, added to the filter's response
    gate: float = 0.0  # weight of the product of the response and the colour score
    rate: float = 1.0  # learning rate, as a multiple of the filter's
    inner: float = 0.8  # side of the target region, as a fraction of the box
    outer: float = 2.0  # side of the background region, in target sizes
    size_gain: float = 0.0  # gain from the colour extent to the box's size
    shape_gain: float = 0.0  # gain from the colour extent to the box's aspect ratio

    def compute_histograms(self, colour_bins: Image, box: Box) -> Floats:
        """Return the normalized target and background histograms for `box`."""
        return _accumulate_histograms(
            colour_bins, *box.centre, *box.size, self.inner, (self.outer - 1) * box.side
        )

    def compute_scores(self, likelihood: Floats, colour_bins: Image, box: Box) -> Floats:
        """Return, for each point, the mean likelihood in the inner part of a `box`-sized region."""
        width, height = (int(side * self.inner / 2) * 2 + 1 for side in box.size)
        return cv2.blur(likelihood.take(colour_bins), (width, height))


def compute_likelihood(histograms: Floats) -> Floats:
    """Return P(target | colour) for each bin. A bin that is empty in both histograms gets 0.1."""
    target, background = histograms
    likelihood: Floats = (target + f32(1e-5)) / (target + background + f32(1e-4))
    return likelihood


@compile_kernel
def quantize_colours(patch: Image, step: int) -> Image:
    """Return the histogram bin of every `step`th pixel of a BGR patch."""
    out = np.empty((patch.shape[0] // step, patch.shape[1] // step), np.intp)
    bits = 8 - _SHIFT
    for row in range(out.shape[0]):
        pixels = patch[row * step].reshape(-1)
        bins = out[row]
        for column in range(out.shape[1]):
            offset = np.uint64(3 * column * step)
            blue = pixels[offset] >> _SHIFT
            green = pixels[offset + np.uint64(1)] >> _SHIFT
            red = pixels[offset + np.uint64(2)] >> _SHIFT
            bins[column] = (((blue << bits) + green) << bits) + red
    return out


@compile_kernel
def _accumulate_histograms(
    colour_bins: Image, x: float, y: float, w: float, h: float, inner: float, margin: float
) -> Floats:
    """Return centre-weighted target and uniform background histograms, each summing to 1."""
    counts = np.zeros((2, _BIN_COUNT), f32)
    target = counts[0]
    background = counts[1]
    size = len(colour_bins)
    radius_x = (w + margin) / 2
    radius_y = (h + margin) / 2
    target_total = 1e-6
    background_total = 1e-6
    for row in range(max(int(y - radius_y), 0), min(int(y + radius_y) + 1, size)):
        v = abs(row - y) * 2 / h
        for column in range(max(int(x - radius_x), 0), min(int(x + radius_x) + 1, size)):
            u = abs(column - x) * 2 / w
            colour = np.uint64(colour_bins[row, column])
            if max(u, v) <= 1:
                weight = max(1 - (u * u + v * v) / (2 * inner * inner), 0.0) ** 2
                target[colour] += weight
                target_total += weight
            elif (row + column) & 1:  # the background is large, so subsample it by two
                background[colour] += 1
                background_total += 1
    for i in range(_BIN_COUNT):
        target[i] *= f32(1 / target_total)
        background[i] *= f32(1 / background_total)
    return counts


@compile_kernel
def measure_extent(
    likelihood: Floats, colour_bins: Image, x: float, y: float, w: float, h: float
) -> tuple[float, float, float]:
    """Return the x and y extent of the target's colours around (x, y), and their contrast.

    An extent is the likelihood-weighted mean distance from the centre, in half box sizes.
    The contrast, from 0 to 1, compares the inside of the box with the band around it.
    """
    size = len(colour_bins)
    radius = _EXTENT_RADIUS
    total = 1e-6
    inner_count = 1e-6
    outer_count = 1e-6
    sum_x = 1e-3
    sum_y = 1e-3
    inner = 0.0
    outer = 0.0
    for row in range(max(int(y - h * radius / 2), 0), min(int(y + h * radius / 2) + 2, size)):
        for column in range(
            max(int(x - w * radius / 2), 0), min(int(x + w * radius / 2) + 2, size)
        ):
            u = abs(column - x) * 2 / w
            v = abs(row - y) * 2 / h
            membership = min(
                max((likelihood[colour_bins[row, column]] - _TARGET_LIKELIHOOD) * 4, 0.0), 1.0
            )
            weight = membership * min(max((radius - max(u, v)) * 4, 0.0), 1.0)
            total = total + weight
            sum_x = sum_x + weight * u
            sum_y = sum_y + weight * v
            if max(u, v) < 0.8:
                inner = inner + membership
                inner_count += 1
            elif max(u, v) > 1.1:
                outer = outer + membership
                outer_count += 1
    inner = inner / inner_count
    outer = outer / outer_count
    return sum_x / total, sum_y / total, max(inner - outer, 0.0) / (inner + 0.1)
