"""Scale estimation by DSST's one-dimensional correlation filter (Danelljan et al., 2014)."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from firmware_app.compiled import compile_kernel
from firmware_app.geometry import Box, Floats, Image, clamp
from firmware_app.tracking.filters import FilterState, blend_states
from firmware_app.tracking.fourier import blend_arrays
from firmware_app.tracking.hog import CELL_PX, compute_hog
from firmware_app.tracking.patches import extract_antialiased_patch
from firmware_app.tracking.response import interpolate_peak

f32 = np.float32
_UPSAMPLING = 8  # response samples per level
_OVERSAMPLING = 1.5  # source patch pixels per pixel of the middle level
_RIDGE = 0.1


@dataclass(frozen=True)
class ScalePyramid:
    """Parameters of the scale filter and of the pyramid that it samples."""

    count: int = 33
    step: float = 1.02  # scale ratio of adjacent levels
    sigma_steps: float = 1.4
    tile_cells: float = 32  # the area that each level is resampled to
    hog_bins: int = 18
    context: float = 1.0  # side of the sampled region, in target sizes
    taper: float = 0.0  # exponent of the Hann window on each level
    rate: float = 1.0  # learning rate, as a multiple of the translation filter's
    mean_removal: float = 0.0  # subtracting the mean level removes the bias to zero scale change
    initial_weight: float = 0.0  # weight of the first frame in the template, against scale drift
    reuses_sample: bool = False  # train on the shifted sample instead of extracting a new one


class ScaleFilter:
    """Estimates the target's scale from HOG features at each level of a scale pyramid."""

    def __init__(self, pyramid: ScalePyramid, box: Box) -> None:
        self._pyramid = pyramid
        columns = max(round(math.sqrt(pyramid.tile_cells * clamp(box.w / box.h, 1 / 4, 4))), 2)
        tile_px = columns * CELL_PX, max(round(pyramid.tile_cells / columns), 2) * CELL_PX
        levels = np.arange(pyramid.count) - pyramid.count // 2
        self._max_scale = pyramid.step ** (pyramid.count // 2)
        self._source_px = [round(side * self._max_scale * _OVERSAMPLING) for side in tile_px]
        # One fixed remap extracts every level from one patch, and stacks them vertically.
        relative_scales = pyramid.step ** levels[:, None] / self._max_scale
        xs, ys = (
            ((np.arange(side) + 0.5) / side - 0.5) * relative_scales * source + (source - 1) / 2
            for side, source in zip(tile_px, self._source_px, strict=True)
        )
        maps = np.broadcast_arrays(xs[:, None, :], ys[:, :, None])
        self._maps = [each.reshape(-1, tile_px[0]).astype(f32) for each in maps]
        x_taper, y_taper = (
            np.hanning(side // CELL_PX + 2)[1:-1] ** pyramid.taper for side in tile_px
        )
        self._taper = np.outer(y_taper, x_taper).astype(f32).ravel()
        self._window = np.cos(np.pi * levels / (pyramid.count + 1)) ** 2
        gaussian = np.exp(-0.5 * (levels / pyramid.sigma_steps) ** 2)
        self._label = np.fft.rfft(np.fft.ifftshift(gaussian)).real
        self._initial_state: FilterState = ()

    def reset_state(self, frame: Image, box: Box) -> FilterState:
        """Train a new initial state on `box`, and return it. Call this before `update`."""
        self._initial_state = self._update_state((), self._extract_sample(frame, box), 1.0)
        return self._initial_state

    def update(
        self, state: FilterState, frame: Image, box: Box, rate: float
    ) -> tuple[FilterState, Box]:
        """Return the state updated at `rate`, and `box` at the estimated scale."""
        pyramid = self._pyramid
        template, power = state
        sample = self._extract_sample(frame, box)
        template = blend_arrays(template, self._initial_state[0], pyramid.initial_weight)
        products = _correlate_levels(template, sample, self._window)
        response = np.fft.irfft(
            np.fft.rfft(products) * self._label / (power + _RIDGE), pyramid.count * _UPSAMPLING
        )
        best = int(response.argmax())
        point_count = len(response)
        peak = best + interpolate_peak(
            response[best - 1], response[best], response[(best + 1) % point_count]
        )
        steps = ((peak / point_count + 0.5) % 1 - 0.5) * pyramid.count
        box = box.scale_by(pyramid.step**steps)
        if pyramid.reuses_sample:
            sample = _shift_levels(sample, steps)
        else:
            sample = self._extract_sample(frame, box)
        return self._update_state(state, sample, min(rate * pyramid.rate, 1.0)), box

    def _update_state(self, state: FilterState, sample: Floats, rate: float) -> FilterState:
        power = np.fft.rfft(_correlate_levels(sample, sample, self._window)).real.astype(f32)
        return blend_states(state, (sample, power), rate)

    def _extract_sample(self, frame: Image, box: Box) -> Floats:
        source = extract_antialiased_patch(
            frame, box.scale_by(self._max_scale * self._pyramid.context), *self._source_px
        )
        grey = cv2.cvtColor(source, cv2.COLOR_BGR2GRAY)
        tiles = cv2.remap(
            grey, self._maps[0], self._maps[1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
        )
        planes = compute_hog(tiles, self._pyramid.hog_bins)
        return _flatten_levels(planes, self._taper, self._pyramid.mean_removal)


@compile_kernel
def _flatten_levels(stacked: Floats, taper: Floats, mean_removal: float) -> Floats:
    """Return one tapered feature row per level, less `mean_removal` times the mean row."""
    planes = stacked.reshape(len(stacked), -1, taper.size)
    _, count, cells = planes.shape
    out = np.empty((count, len(planes) * cells), f32)
    level_sum = np.zeros(len(planes) * cells, f32)
    for level in range(count):
        for index in range(len(planes)):
            source = planes[index, level]
            row = out[level, index * cells :]
            for i in range(cells):
                row[i] = source[i] * taper[i]
        for i in range(level_sum.size):
            level_sum[i] += out[level, i]
    for level in range(count):
        for i in range(level_sum.size):
            out[level, i] -= f32(mean_removal / count) * level_sum[i]
    return out


@compile_kernel
def _correlate_levels(a: Floats, b: Floats, window: Floats) -> Floats:
    """Return the windowed circular correlation along the levels, summed over features."""
    count, length = a.shape
    out = np.zeros(count)
    for i in range(count):
        for j in range(count):
            product = f32(0.0)
            for k in range(length):
                product += a[i, k] * b[j, k]
            out[j - i] += product * window[i] * window[j]
    return out


@compile_kernel
def _shift_levels(sample: Floats, steps: float) -> Floats:
    """Return `sample` shifted by `steps` levels, by linear interpolation."""
    out = np.empty_like(sample)
    for level in range(len(sample)):
        position = min(max(level + steps, 0.0), len(sample) - 1.001)
        below = sample[int(position)]
        above = sample[int(position) + 1]
        fraction = f32(position % 1)
        for k in range(below.size):
            out[level, k] = below[k] + fraction * (above[k] - below[k])
    return out
