"""Calibrates the int8 range of each tensor from activation histograms of sample images."""

from collections.abc import Iterable

import cv2
import numpy as np

from firmware_app.detection.build.darknet import Network
from firmware_app.detection.build.onnx_graph import to_onnx
from firmware_app.detection.build.quantize import apply_activation
from firmware_app.detection.runtimes import load_onnx
from firmware_app.geometry import Floats, Image, Pair

# The bins are uniform in arcsinh(value), since the values' scale is not known in advance.
_BIN_COUNT = 2048
_MAX_ARCSINH = 10.0
_BIN_CENTRES = np.sinh(
    (np.arange(_BIN_COUNT) + 0.5 - _BIN_COUNT / 2) * 2 * _MAX_ARCSINH / _BIN_COUNT
)
# The rare large activations encode the objects, so clipping error outweighs rounding error.
_CLIP_COST = 4.0


def _compute_arcsinh(values: Floats) -> Floats:
    """Equivalent to np.arcsinh, which is several times slower without AVX-512."""
    result = values * values
    result += 1
    np.sqrt(result, out=result)
    result += np.abs(values)
    np.log(result, out=result)
    np.copysign(result, values, out=result)
    return result


def measure_ranges(network: Network, images: Iterable[Image]) -> dict[str, Pair]:
    """Return the (min, max) to represent for each conv and add output, except the YOLO heads."""
    names = [op.name for op in network.ops if op.kind in ("conv", "add")]
    names = [name for name in names if name not in network.heads]
    runtime = load_onnx(to_onnx(network, {}, names), threads=0)
    counts = np.zeros((len(names), _BIN_COUNT))
    for image in images:
        outputs = runtime.run(cv2.resize(image, (network.width_px, network.height_px)))
        for histogram, values in zip(counts, outputs, strict=True):
            compressed = _compute_arcsinh(values.reshape(-1, values.shape[-1]))
            histogram += cv2.calcHist(
                [compressed], [0], None, [_BIN_COUNT], [-_MAX_ARCSINH, _MAX_ARCSINH]
            ).ravel()
    activations = {op.inputs[0]: op.kind for op in network.ops if op.kind in ("leaky", "mish")}
    return {
        name: _find_best_range(histogram, activations.get(name, "linear"))
        for name, histogram in zip(names, counts, strict=True)
    }


def _find_best_range(counts: Floats, activation: str) -> Pair:
    """Grid-search the range that minimizes rounding plus clipping MSE after `activation`."""
    values = _BIN_CENTRES[counts > 0]
    probabilities = counts[counts > 0] / counts.sum()
    exact = apply_activation(activation, values)
    slope = (apply_activation(activation, values + 1e-3) - exact) / 1e-3
    fractions = np.geomspace(0.05, 1, 48)
    lows = min(values[0], -1e-3) * fractions
    highs = max(values[-1], 1e-3) * fractions

    def compute_clip_error(clipped: Floats) -> Floats:
        error: Floats = (apply_activation(activation, clipped) - exact) ** 2 @ probabilities
        return _CLIP_COST * error

    scale = (highs - lows[:, None]) / 255
    # The 0.5 accounts for rounding the activation's output too.
    error = scale**2 / 12 * (slope**2 @ probabilities + 0.5)
    error += compute_clip_error(np.maximum(values, lows[:, None]))[:, None]
    error += compute_clip_error(np.minimum(values, highs[:, None]))
    low, high = np.unravel_index(error.argmin(), error.shape)
    return round(float(lows[low]), 4), round(float(highs[high]), 4)
