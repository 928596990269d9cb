"""Post-training int8 quantization, shared by the ONNX and TFLite exporters."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from firmware_app.detection.build.darknet import INPUT_TENSOR, LEAKY_SLOPE, Network, Op
from firmware_app.geometry import Floats, Pair

Ranges = Mapping[str, Pair]  # the min and max representable value, for each conv and add
_MISH_MIN = -0.31


class QuantizationParams(NamedTuple):
    """Affine quantization: value = scale * (code - zero_point), for codes of 0 to 255."""

    scale: float
    zero_point: int


def apply_activation(kind: str, values: Floats) -> Floats:
    if kind == "leaky":
        return np.where(values < 0, values * LEAKY_SLOPE, values)
    return values * np.tanh(np.logaddexp(0, values)) if kind == "mish" else values


def plan_quantization(network: Network, ranges: Ranges) -> dict[str, QuantizationParams]:
    """Return the quantization parameters of each tensor, by name.

    The YOLO heads stay in float: 8 bits there would cause box size errors of several percent.
    """
    tensor_ranges: dict[str, list[float]] = {INPUT_TENSOR: [0.0, 1.0]}
    for op in network.ops:
        if op.name in network.heads:
            continue
        if op.kind in ("conv", "add"):
            tensor_ranges[op.name] = list(ranges[op.name])
        elif op.kind in ("leaky", "mish"):
            low, high = tensor_ranges[op.inputs[0]]
            tensor_ranges[op.name] = [low * LEAKY_SLOPE if op.kind == "leaky" else _MISH_MIN, high]
        else:
            # These ops only copy values, so their tensors share a range to avoid requantization.
            input_ranges = [tensor_ranges[name] for name in op.inputs]
            merged = [min(s[0] for s in input_ranges), max(s[1] for s in input_ranges)]
            tensor_ranges[op.name] = merged
            for name, value_range in tensor_ranges.items():
                if any(value_range is other for other in input_ranges):
                    tensor_ranges[name] = merged
    quantization = {}
    for name, (low, high) in tensor_ranges.items():
        scale = (high - low) / 255
        quantization[name] = QuantizationParams(float(np.float32(scale)), round(-low / scale))
    return quantization


def quantize_conv(
    op: Op, source: QuantizationParams, max_code: int
) -> tuple[Floats, Floats, Floats]:
    """Return the symmetric int8 weights, the per-filter scales and the int32 bias."""
    flat = op.weights.reshape(len(op.weights), -1)
    # A near-zero filter still needs a scale large enough for its bias to fit in int32.
    min_scale = np.abs(op.bias) / source.scale / 2**30 + 1e-12
    scales = np.maximum(np.abs(flat).max(axis=1) / max_code, min_scale).astype(np.float32)
    unrounded = flat / scales[:, None]
    # Error diffusion: rounding the cumulative sum passes each error to the kernel's next tap.
    # Neighbouring pixels are correlated, so the errors cancel instead of accumulating.
    tap_count = op.size * op.size
    rounded_sums = np.rint(unrounded.reshape(len(flat), -1, tap_count).cumsum(axis=2))
    codes = np.diff(rounded_sums, axis=2, prepend=0).clip(-max_code, max_code)
    bias = np.rint(op.bias / (scales * np.float32(source.scale))).astype(np.int32)
    return codes.reshape(op.weights.shape).astype(np.int8), scales, bias
