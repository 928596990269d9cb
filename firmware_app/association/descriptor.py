"""A cheap appearance descriptor: histograms of four horizontal bands, and a coarse template."""

from typing import NamedTuple

import cv2
import numpy as np

from firmware_app.compiled import compile_kernel
from firmware_app.geometry import Box, Floats, Image
from firmware_app.tracking.patches import extract_antialiased_patch

_LUMA_BINS = 9
_CHROMA_BINS = 7
_WIDTH_PX = 16
_HEIGHT_PX = 32
_MARGIN_PX = 4  # of background on each side
_BAND_WEIGHTS = (1 / 6, 1 / 3, 1 / 3, 1 / 6)  # heads and feet discriminate less
_BAND_COUNT = len(_BAND_WEIGHTS)


class Descriptor(NamedTuple):
    """Unit vectors, so that a dot product is a similarity."""

    colour: Floats
    luma: Floats
    template: Floats  # zero-mean, so invariant to brightness and colour


def compute_descriptor(image: Image, box: Box, gains: Floats | None = None) -> Descriptor:
    """`gains` multiply the blue, green and red channels, to undo a change of illumination."""
    columns = _WIDTH_PX + 2 * _MARGIN_PX
    region = Box.from_centre(box.centre, (box.w * columns / _WIDTH_PX, box.h))
    patch = extract_antialiased_patch(image, region, columns, _HEIGHT_PX)
    patch = patch if gains is None else cv2.transform(patch, np.diag(gains))
    return Descriptor(*_describe_patch(patch))


@compile_kernel
def _find_bin(value: float, bin_count: int) -> tuple[int, float]:
    """The bin below a `value` of 0 to 1, and the fraction that goes to the bin above."""
    position = min(max(value, 0.0), 0.9999) * (bin_count - 1)
    return int(position), position - int(position)


@compile_kernel
def _suppress_background(counts: Floats) -> Floats:
    """Down-weight the box's bins that its margins fill too, and take Hellinger's square root."""
    result = np.empty_like(counts[0])
    for band in range(_BAND_COUNT):
        inner, outer = counts[0, band], counts[1, band]
        weighted = inner**2 / (inner + outer * (2 * inner.sum() / outer.sum()) + np.float32(1e-6))
        result[band] = np.sqrt(weighted * (_BAND_WEIGHTS[band] / weighted.sum()))
    vector: Floats = result.ravel()
    return vector


@compile_kernel
def _describe_patch(patch: Image) -> tuple[Floats, Floats, Floats]:
    colours = np.zeros((2, _BAND_COUNT, _LUMA_BINS, _CHROMA_BINS, _CHROMA_BINS), np.float32)
    lumas = np.zeros((2, _BAND_COUNT, _LUMA_BINS), np.float32)
    cells = np.zeros((_HEIGHT_PX // 2, _WIDTH_PX // 2), np.float32)
    for column in range(patch.shape[1]):
        x = 2 * (column - _MARGIN_PX) / (_WIDTH_PX - 1) - 1
        is_margin = int(abs(x) > 1.01)
        weight = 1.0 if is_margin else np.exp(-0.5 * (2.2 * x) ** 2)
        for row in range(_HEIGHT_PX):
            band = row * _BAND_COUNT // _HEIGHT_PX
            blue, green, red = patch[row, column]
            luma = 0.114 * blue + 0.587 * green + 0.299 * red
            if not is_margin:
                cells[row // 2, (column - _MARGIN_PX) // 2] += luma
            # Bins are narrow in the dark and near grey, where most clothes are.
            y, dy = _find_bin(np.sqrt(luma / 255), _LUMA_BINS)
            u, du = _find_bin(0.5 + 0.65 * (blue - luma) / (abs(blue - luma) + 35), _CHROMA_BINS)
            v, dv = _find_bin(0.5 + 0.65 * (red - luma) / (abs(red - luma) + 28), _CHROMA_BINS)
            for step, count in enumerate((weight * (1 - dy), weight * dy)):
                lumas[is_margin, band, y + step] += count
                plane = colours[is_margin, band, y + step]
                plane[u, v] += count * (1 - du) * (1 - dv)
                plane[u, v + 1] += count * (1 - du) * dv
                plane[u + 1, v] += count * du * (1 - dv)
                plane[u + 1, v + 1] += count * du * dv
    template = cells.ravel() - np.float32(cells.mean())
    template /= np.float32(np.sqrt((template**2).sum() + 16 * template.size))  # above the noise
    colour = _suppress_background(colours.reshape(2, _BAND_COUNT, -1))
    return colour, _suppress_background(lumas), template
