"""The tracker's numerical kernels, against analytic results."""

import cv2
import numpy as np
import pytest

from firmware_app.geometry import Box
from firmware_app.tracking.fourier import (
    compute_dft,
    compute_phase_shift,
    correlate_spectra,
    to_responses,
)
from firmware_app.tracking.hog import compute_hog
from firmware_app.tracking.response import compute_apce, refine_peak
from firmware_app.tracking.sharpness import AdaptiveRate, compute_tenengrad
from testing.scenes import draw_frame


def pack_planes(planes):
    return compute_dft((planes[::2] + 1j * planes[1::2]).astype(np.complex64))


def test_packed_correlation_equals_sum_of_real_correlations():
    a, b = np.random.default_rng(0).normal(size=(2, 6, 16, 16))
    expected = (np.fft.fft2(a).conj() * np.fft.fft2(b)).sum(axis=0)
    np.testing.assert_allclose(
        correlate_spectra(pack_planes(a), pack_planes(b)), expected, atol=0.02
    )


def test_shift_moves_peak_and_phase_ramp_restores_it():
    planes = np.random.default_rng(1).normal(size=(4, 16, 16))
    model = pack_planes(planes)
    shifted = pack_planes(np.roll(planes, (-2, 3), axis=(1, 2)))
    shifted_response, restored_response = to_responses(
        correlate_spectra(model, shifted),
        correlate_spectra(model, shifted * compute_phase_shift(16, 3, -2)),
    )
    assert refine_peak(shifted_response, *cv2.minMaxLoc(shifted_response)[3]) == pytest.approx(
        (6, -4), abs=0.05
    )
    assert refine_peak(restored_response, *cv2.minMaxLoc(restored_response)[3]) == pytest.approx(
        (0, 0), abs=0.05
    )


@pytest.mark.parametrize("degrees", range(0, 360, 30))
def test_hog_bin_matches_gradient_direction(degrees):
    y, x = np.mgrid[:32, :32] - 16
    ramp = (128 + 5 * (x * np.cos(np.radians(degrees)) + y * np.sin(np.radians(degrees)))).astype(
        np.uint8
    )
    cell = compute_hog(ramp, 12)[:, 4, 4]
    assert cell[:12].argmax() == degrees // 30
    assert cell[12:18].argmax() == degrees // 30 % 6


def test_hog_is_nearly_contrast_invariant():
    grey = draw_frame()[:64, :64, 1].copy()
    assert (
        np.corrcoef(compute_hog(grey, 12).ravel(), compute_hog(grey // 2, 12).ravel())[0, 1] > 0.95
    )


def test_apce_of_impulse_equals_sample_count():
    response = np.zeros((10, 10), np.float32)
    response[3, 4] = 0.7
    assert compute_apce(response, 0.0, 0.7) == pytest.approx(100)


def test_tenengrad_matches_ramp_slope_and_decreases_with_blur():
    ramp = np.tile(np.arange(0, 192, 4, dtype=np.uint8), (48, 1))
    assert compute_tenengrad(ramp, Box(0, 0, 48, 48)) == pytest.approx((8 * 4) ** 2 * 46 / 48)
    sharp = draw_frame()
    box = Box(100, 60, 60, 60)
    assert compute_tenengrad(cv2.blur(sharp, (15, 15)), box) < compute_tenengrad(sharp, box) / 2


@pytest.mark.parametrize(
    ("sharpness", "factor"), [(100, 1), (50, 2), (400, 0.5), (10, 5), (3, 0), (0, 0)]
)
def test_blur_raises_learning_rate_until_cut_off(sharpness, factor):
    assert AdaptiveRate().compute_factor(sharpness, 100) == factor
