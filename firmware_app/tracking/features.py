"""Feature extraction: from an image patch to the spectra of windowed feature planes."""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from firmware_app.compiled import compile_kernel
from firmware_app.geometry import Floats, Image
from firmware_app.tracking.fourier import Spectra, compute_dft
from firmware_app.tracking.hog import CELL_PX, compute_hog

f32 = np.float32
_NO_PLANES = np.empty((0, 0, 0), f32)
_COLOUR_KNEE = 44.0  # in grey levels; chroma saturates above this


@dataclass(frozen=True)
class FeatureExtractor:
    """A choice of HOG, grey and opponent-colour features on a square grid of cells."""

    cells: int = 32  # along each side of the window
    hog_bins: int = 18  # 0: no gradients, and a cell is one pixel
    grey_weight: float = 1.0
    colour_weight: float = 0.0
    normalized: bool = False  # subtract each plane's mean, and scale to unit total power
    taper: float = 1.0  # the exponent of the cosine window

    @property
    def patch_px(self) -> int:
        return self.cells * (CELL_PX if self.hog_bins else 1)

    def compute_spectra(self, patch: Image) -> Spectra:
        """Return the packed feature spectra of a BGR patch whose side is `patch_px`."""
        gradients = _NO_PLANES
        if self.hog_bins:
            gradients = compute_hog(cv2.cvtColor(patch, cv2.COLOR_BGR2GRAY), self.hog_bins)
            for _ in range(2):  # OpenCV halves far faster than it quarters
                patch = cv2.resize(patch, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        colours = _compute_colour_planes(patch, self.grey_weight, self.colour_weight)
        window = _build_cosine_window(self.cells, self.taper)
        return compute_dft(_pack_planes(gradients, colours, window, self.normalized))


@cache
def _build_cosine_window(cells: int, taper: float) -> Floats:
    profile = np.sin(np.pi * (np.arange(cells) + 0.5) / cells) ** (2 * taper)
    return np.outer(profile, profile).astype(f32)


@compile_kernel
def _compute_colour_planes(cells: Image, grey_weight: float, colour_weight: float) -> Floats:
    """Return the grey plane and, if `colour_weight`, red-green and yellow-blue opponent planes."""
    pixels = cells.reshape(-1)
    count = pixels.size // 3
    out = np.empty((3, count), f32)
    for i in range(count):
        blue = f32(pixels[3 * i])
        green = f32(pixels[3 * i + 1])
        red = f32(pixels[3 * i + 2])
        red_green = f32(0.707) * (red - green)
        yellow_blue = f32(0.408) * (red + green - blue - blue)
        gain = f32(colour_weight) / (np.sqrt(red_green**2 + yellow_blue**2) + f32(_COLOUR_KNEE))
        out[0, i] = f32(grey_weight) * ((blue + green + red) / f32(765.0) - f32(0.5))
        out[1, i] = red_green * gain
        out[2, i] = yellow_blue * gain
    return out[: 3 if colour_weight else 1].reshape(-1, cells.shape[0], cells.shape[1])


@compile_kernel
def _pack_planes(gradients: Floats, colours: Floats, window: Floats, normalized: bool) -> Spectra:
    """Multiply the planes by `window`, and pack each pair into one complex plane."""
    count = len(gradients) + len(colours)
    weights = window.reshape(-1)
    planes = np.zeros((count + count % 2, weights.size), f32)
    total_weight = f32(0.0)
    power = f32(0.0)
    for i in range(weights.size):
        total_weight += weights[i]
    for index in range(count):
        source = gradients[index] if index < len(gradients) else colours[index - len(gradients)]
        values = source.reshape(-1)
        plane = planes[index]
        mean = f32(0.0)
        for i in range(weights.size * normalized):
            mean += values[i] * weights[i]
        mean /= total_weight
        for i in range(weights.size):
            plane[i] = (values[i] - mean) * weights[i]
            power += plane[i] * plane[i]
    gain = f32(1.0) / np.sqrt(power + f32(1.0)) if normalized else f32(1.0)
    out = np.empty((len(planes) // 2, weights.size), np.complex64)
    for index in range(len(out)):
        real = planes[2 * index]
        imaginary = planes[2 * index + 1]
        pair = out[index].view(f32)
        for i in range(weights.size):
            pair[2 * i] = gain * real[i]
            pair[2 * i + 1] = gain * imaginary[i]
    return out.reshape(-1, window.shape[0], window.shape[1])
