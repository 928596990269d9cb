"""Fourier-domain operations on feature planes.

Two real planes are packed into one complex plane, which halves the work as a real FFT would. They
need no unpacking: the real part of a correlation of packed planes is the sum of both correlations.
"""

import cv2
import numpy as np

from firmware_app.compiled import compile_kernel
from firmware_app.geometry import Floats

Spectra = Floats  # complex64: planes, rows, columns
f32 = np.float32


def compute_dft(planes: Spectra, inverse: bool = False) -> Spectra:
    """Replace each complex plane with its 2-D DFT, in place, and return `planes`."""
    flags = cv2.DFT_INVERSE | cv2.DFT_SCALE if inverse else 0
    for plane in planes.view(f32).reshape(-1, *planes.shape[-2:], 2):
        cv2.dft(plane, plane, flags)
    return planes


def blend_arrays(old: Floats, new: Floats, rate: float) -> Floats:
    """Return `(1 - rate) * old + rate * new`. `old` is not modified, to allow a rollback."""
    if rate >= 1:
        return new
    parts = old.view(f32).reshape(1, -1), new.view(f32).reshape(1, -1)
    return cv2.addWeighted(parts[0], 1 - rate, parts[1], rate, 0).view(new.dtype).reshape(new.shape)


@compile_kernel
def correlate_spectra(model: Spectra, sample: Spectra) -> Spectra:
    """Return the spectrum of the cross-correlation, summed over the packed planes."""
    size = sample.shape[1]
    real = np.zeros(size * size, f32)
    imaginary = np.zeros(size * size, f32)
    for index in range(len(sample)):
        a = model[index].reshape(-1)
        b = sample[index].reshape(-1)
        for i in range(size * size):
            real[i] += a[i].real * b[i].real + a[i].imag * b[i].imag
            imaginary[i] += a[i].real * b[i].imag - a[i].imag * b[i].real
    # Hermitian symmetrization keeps only the real part of the correlation.
    out = np.empty((size, size), np.complex64)
    for row in range(size):
        row_start = row * size
        mirrored_row_start = (size - row) % size * size
        for column in range(size):
            direct = np.uint64(row_start + column)
            mirrored = np.uint64(mirrored_row_start + (size - column if column else 0))
            out[row, column] = complex(
                f32(0.5) * (real[direct] + real[mirrored]),
                f32(0.5) * (imaginary[direct] - imaginary[mirrored]),
            )
    return out


@compile_kernel
def compute_phase_shift(size: int, dx_cells: float, dy_cells: float) -> Spectra:
    """Return the phase ramp that moves the point (`dx_cells`, `dy_cells`) to the origin."""
    phasors = np.empty((2, size), np.complex64)
    out = np.empty((size, size), np.complex64)
    for i in range(size):
        frequency = 2 * np.pi * (i if i <= size // 2 else i - size) / size
        for axis, angle in enumerate((frequency * dx_cells, frequency * dy_cells)):
            # The Nyquist term stays real, so that real planes remain real.
            phasors[axis, i] = complex(np.cos(angle), np.sin(angle) if i != size // 2 else 0.0)
    for row in range(size):
        for column in range(size):
            out[row, column] = phasors[1, row] * phasors[0, column]
    return out


def compute_gaussian_spectrum(size: int, sigma_cells: float) -> Floats:
    """Return the spectrum of the desired response: a Gaussian of height 1 at zero shift."""
    gaussian = np.exp(-0.5 * (np.fft.fftfreq(size, 1 / size) / sigma_cells) ** 2)
    spectrum = np.fft.fft(gaussian).real
    return np.outer(spectrum, spectrum).astype(f32)


def to_responses(first: Spectra, second: Spectra) -> tuple[Floats, Floats]:
    """Return two response maps from one inverse DFT, upsampled 2x, with zero shift centred."""
    packed = _pad_spectra(first, second)
    cv2.dft(packed, packed, cv2.DFT_INVERSE)
    real, imaginary = cv2.split(packed)
    return real, imaginary


@compile_kernel
def _pad_spectra(first: Spectra, second: Spectra) -> Floats:
    """Pack two spectra as `first + i * second`, zero-padded to twice the size."""
    size = len(first)
    out = np.zeros((2 * size, 2 * size, 2), f32)
    for row in range(1 - size // 2, size // 2):
        for column in range(1 - size // 2, size // 2):
            gain = f32(1 - 2 * ((row + column) & 1)) / f32(size * size)  # the sign is an fftshift
            a = first[row, column]
            b = second[row, column]
            out[row, column, 0] = gain * (a.real - b.imag)
            out[row, column, 1] = gain * (a.imag + b.real)
    return out
