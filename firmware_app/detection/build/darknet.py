"""Parses a Darknet .cfg and .weights pair into a graph of primitive operations."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from firmware_app.detection.decode import YoloHead
from firmware_app.errors import FollowcamError
from firmware_app.files import read_text
from firmware_app.geometry import Floats

MAX_TEXT_MB = 1  # of a .cfg or .names file
MAX_WEIGHTS_BYTES = 1 << 30
LEAKY_SLOPE = 0.1
INPUT_TENSOR = "image"

OpKind = Literal["conv", "leaky", "mish", "add", "concat", "split", "pool", "upsample"]


@dataclass
class Op:
    """One operation of a `Network`, with `channels` output channels."""

    kind: OpKind
    name: str  # also the name of its output tensor
    inputs: list[str]
    channels: int
    size: int = 1  # of a kernel or pooling window; for a split, the number of groups
    stride: int = 1  # for a split, the index of the selected group
    pad: int = 0
    weights: Floats = field(default_factory=lambda: np.empty(0))  # out, in, rows, columns
    bias: Floats = field(default_factory=lambda: np.empty(0))


@dataclass
class Network:
    """A graph whose input is a BGR image in [0, 1], with batch normalization folded in."""

    width_px: int
    height_px: int
    classes: int = 0
    ops: list[Op] = field(default_factory=list)
    heads: dict[str, YoloHead] = field(default_factory=dict)  # by input tensor name

    @property
    def outputs(self) -> list[str]:
        return list(self.heads)


@dataclass
class _CfgSection:
    kind: str
    location: str
    values: dict[str, str] = field(default_factory=dict)

    def get_floats(self, key: str, default: str = "") -> list[float]:
        try:
            return [float(part) for part in self.values.get(key, default).rstrip(",").split(",")]
        except ValueError:
            raise self.create_error(f"needs a number for {key}") from None

    def get_int(self, key: str, default: str = "", minimum: int = 0) -> int:
        value = self.get_floats(key, default)[0]
        if not minimum <= value <= 1 << 16:
            raise self.create_error(f"has {key}={value:g}, expected {minimum} to {1 << 16}")
        return int(value)

    def create_error(self, problem: str) -> FollowcamError:
        return FollowcamError(f"{self.location}: [{self.kind}] {problem}. Correct the .cfg file.")


def _read_sections(path: Path) -> list[_CfgSection]:
    sections: list[_CfgSection] = []
    lines = read_text(path, MAX_TEXT_MB).splitlines()
    for number, raw in enumerate(lines, 1):
        line = raw.partition("#")[0].partition(";")[0].strip().lower()
        key, equals, value = line.partition("=")
        if line.startswith("["):
            sections.append(_CfgSection(line.strip("[] "), f"{path} line {number}"))
        elif equals and sections:
            sections[-1].values[key.strip()] = value.strip()
        elif line:
            raise FollowcamError(f"{path} line {number}: expected [section] or key=value.")
    if not sections or sections[0].kind not in ("net", "network"):
        raise FollowcamError(f"{path} does not begin with [net]. Give a Darknet .cfg file.")
    return sections


class _WeightReader:
    """Reads the float32 values of a .weights file sequentially."""

    def __init__(self, path: Path, cfg: Path) -> None:
        self._path = path
        self._cfg = cfg
        size = path.stat().st_size
        if size > MAX_WEIGHTS_BYTES:
            raise FollowcamError(f"{path} is over the limit of 1 GB. Use a smaller network.")
        if size < 20:
            raise self._create_error("is truncated")
        major, minor = np.fromfile(path, "<i4", 2).tolist()
        self._values = np.fromfile(path, "<f4", offset=20 if major * 10 + minor >= 2 else 16)

    def read(self, count: int) -> Floats:
        values = self._values[:count]
        self._values = self._values[count:]
        if len(values) < count:
            raise self._create_error("is truncated")
        if not np.isfinite(values).all():
            raise self._create_error("contains NaN or infinite values")
        return values

    def check_exhausted(self) -> None:
        if len(self._values):
            raise self._create_error(f"has {self._values.nbytes:,} bytes too many")

    def _create_error(self, problem: str) -> FollowcamError:
        return FollowcamError(
            f"{self._path} {problem}: it is corrupt, or does not match {self._cfg.name}. "
            "Copy it again, and check that it was trained with this .cfg."
        )


def read_names(path: Path) -> list[str]:
    """Read class names, one per line, skipping blank lines."""
    return [line.strip() for line in read_text(path, MAX_TEXT_MB).splitlines() if line.strip()]


def read_network(cfg: Path, weights: Path) -> Network:
    """Parse and validate a YOLO network, raising FollowcamError for unsupported layers."""
    net, *layers = _read_sections(cfg)
    network = Network(net.get_int("width", minimum=32), net.get_int("height", minimum=32))
    if net.get_int("channels", "3") != 3 or network.width_px % 32 or network.height_px % 32:
        raise net.create_error("needs channels=3, and a width and height that are multiples of 32")
    reader = _LayerReader(network, _WeightReader(weights, cfg))
    for layer in layers:
        reader.read(layer)
    reader.weights.check_exhausted()
    if not network.heads:
        raise FollowcamError(f"{cfg} has no [yolo] layer. Give the .cfg of a YOLO detector.")
    return network


class _LayerReader:
    """Appends the operations of each Darknet layer to `network`."""

    def __init__(self, network: Network, weights: _WeightReader) -> None:
        self.network = network
        self.weights = weights
        self._layer_outputs: list[Op] = []  # by Darknet layer index
        self._last_op = Op("concat", INPUT_TENSOR, [], 3)

    def read(self, layer: _CfgSection) -> None:
        readers = {
            "convolutional": self._read_convolutional,
            "route": self._read_route,
            "shortcut": self._read_shortcut,
            "maxpool": self._read_maxpool,
            "upsample": self._read_upsample,
            "yolo": self._read_yolo,
        }
        if layer.kind not in readers:
            raise layer.create_error(f"is not one of the supported layers ({', '.join(readers)})")
        readers[layer.kind](layer)
        self._layer_outputs.append(self._last_op)

    def _add_op(self, kind: OpKind, inputs: list[Op], channels: int, **fields: Any) -> Op:
        name = f"{kind}{len(self._layer_outputs)}"
        self._last_op = Op(kind, name, [op.name for op in inputs], channels, **fields)
        self.network.ops.append(self._last_op)
        return self._last_op

    def _get_referenced_ops(self, layer: _CfgSection, key: str) -> list[Op]:
        try:
            return [self._layer_outputs[int(index)] for index in layer.get_floats(key)]
        except IndexError:
            raise layer.create_error(
                f"refers in {key} to a layer that does not precede it"
            ) from None

    def _add_activation(self, layer: _CfgSection, default: str) -> None:
        activation = layer.values.get("activation", default)
        if activation in ("leaky", "mish"):
            kind: OpKind = "leaky" if activation == "leaky" else "mish"
            self._add_op(kind, [self._last_op], self._last_op.channels)
        elif activation != "linear":
            raise layer.create_error(
                f"has activation {activation}; leaky, mish and linear are supported"
            )

    def _read_convolutional(self, layer: _CfgSection) -> None:
        source = self._last_op
        filters = layer.get_int("filters", minimum=1)
        size = layer.get_int("size", "1", minimum=1)
        stride = layer.get_int("stride", "1", minimum=1)
        if layer.get_int("groups", "1") != 1 or layer.get_int("dilation", "1") != 1:
            raise layer.create_error("uses groups or dilation, which are not supported")
        pad = size // 2 if layer.get_int("pad", "0") else layer.get_int("padding", "0")
        op = self._add_op("conv", [source], filters, size=size, stride=stride, pad=pad)
        op.bias = self.weights.read(filters)
        gain: Floats = np.ones(filters, np.float32)
        if layer.get_int("batch_normalize", "0"):
            scale, mean, variance = self.weights.read(3 * filters).reshape(3, filters)
            gain = scale / np.sqrt(np.abs(variance) + np.float32(1e-5))
            op.bias = op.bias - mean * gain
        kernels = self.weights.read(filters * source.channels * size * size)
        op.weights = kernels.reshape(filters, -1, size, size) * gain[:, None, None, None]
        if source.name == INPUT_TENSOR:
            op.weights = op.weights[:, ::-1].copy()  # Darknet takes RGB, OpenCV has BGR
        self._add_activation(layer, "logistic")

    def _read_route(self, layer: _CfgSection) -> None:
        sources = self._get_referenced_ops(layer, "layers")
        group_count = layer.get_int("groups", "1", minimum=1)
        group_id = layer.get_int("group_id", "0")
        self._last_op = sources[0]
        if group_count > 1:
            if len(sources) > 1 or group_id >= group_count or self._last_op.channels % group_count:
                raise layer.create_error("must split one layer into equal groups")
            self._add_op(
                "split",
                sources,
                self._last_op.channels // group_count,
                size=group_count,
                stride=group_id,
            )
        elif len(sources) > 1:
            self._add_op("concat", sources, sum(op.channels for op in sources))

    def _read_shortcut(self, layer: _CfgSection) -> None:
        sources = [self._last_op, *self._get_referenced_ops(layer, "from")]
        if len(sources) != 2 or sources[0].channels != sources[1].channels:
            raise layer.create_error("must add two layers with the same number of filters")
        self._add_op("add", sources, self._last_op.channels)
        self._add_activation(layer, "linear")

    def _read_maxpool(self, layer: _CfgSection) -> None:
        stride = layer.get_int("stride", "1", minimum=1)
        size = layer.get_int("size", str(stride), minimum=1)
        self._add_op("pool", [self._last_op], self._last_op.channels, size=size, stride=stride)

    def _read_upsample(self, layer: _CfgSection) -> None:
        self._add_op(
            "upsample", [self._last_op], self._last_op.channels, stride=layer.get_int("stride", "2")
        )

    def _read_yolo(self, layer: _CfgSection) -> None:
        anchor_sides_px = layer.get_floats("anchors")
        mask = [int(index) for index in layer.get_floats("mask")]
        classes = layer.get_int("classes", minimum=1)
        self.network.classes = classes
        if layer.get_int("new_coords", "0"):
            raise layer.create_error("uses new_coords (Scaled-YOLOv4), which is not supported")
        if max(mask) * 2 + 2 > len(anchor_sides_px):
            raise layer.create_error("has a mask index beyond its anchors")
        filters = len(mask) * (classes + 5)
        if self._last_op.kind != "conv" or self._last_op.channels != filters:
            raise layer.create_error(
                f"needs a linear convolution of {filters} filters just before it"
            )
        anchors = [(anchor_sides_px[2 * index], anchor_sides_px[2 * index + 1]) for index in mask]
        self.network.heads[self._last_op.name] = YoloHead(
            anchors, layer.get_floats("scale_x_y", "1")[0]
        )
