"""Builds the ONNX graph of OSNet (Zhou et al., 2019) from a torchreid state dict."""

from collections.abc import Mapping

import numpy as np
from onnx import ModelProto, TensorProto, helper

from firmware_app.detection.build.onnx_graph import OnnxGraph
from firmware_app.geometry import Floats

_BATCH_NORM_EPSILON = 1e-5


def convert_osnet(state: Mapping[str, Floats]) -> ModelProto:
    """Return a model from normalized RGB images in NCHW layout to their features."""
    graph = _OsnetGraph(state)
    x = graph.add_layer("Relu", graph.add_conv("images", "conv1.conv", "conv1.bn", stride=2))
    x = graph.add_layer("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage in ("conv2", "conv3", "conv4"):
        x = graph.add_block(graph.add_block(x, f"{stage}.0"), f"{stage}.1")
        if stage != "conv4":
            x = graph.add_layer("Relu", graph.add_normalized_conv(x, f"{stage}.2.0"))
            x = graph.add_layer("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2])
    x = graph.add_layer("Relu", graph.add_normalized_conv(x, "conv5"))
    x = graph.add_conv(graph.add_layer("GlobalAveragePool", x), "fc.0", "fc.1")
    x = graph.add_layer("Flatten", graph.add_layer("Relu", x))
    graph_proto = helper.make_graph(
        graph.nodes,
        "osnet",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, [None] * 4)],
        [helper.make_tensor_value_info(x, TensorProto.FLOAT, [None] * 2)],
        graph.constants,
    )
    return helper.make_model(graph_proto, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)


class _OsnetGraph(OnnxGraph):
    """Each method takes and returns tensor names. A `prefix` selects keys of the state dict."""

    def __init__(self, state: Mapping[str, Floats]) -> None:
        super().__init__({})
        self._state = state

    def add_layer(self, kind: str, *inputs: str | Floats, **attributes: int | list[int]) -> str:
        return self.add_node(kind, list(inputs), f"{kind}_{len(self.nodes)}", **attributes)

    def add_conv(
        self,
        x: str,
        prefix: str,
        norm_prefix: str = "",
        stride: int = 1,
        is_depthwise: bool = False,
    ) -> str:
        """Add a convolution or linear layer, with the batch norm at `norm_prefix` folded in."""
        weight = self._state[f"{prefix}.weight"]
        weight = weight[..., None, None] if weight.ndim == 2 else weight
        bias = self._state.get(f"{prefix}.bias", np.zeros(len(weight), np.float32))
        if norm_prefix:
            gamma, beta, mean, variance = (
                self._state[f"{norm_prefix}.{name}"]
                for name in ("weight", "bias", "running_mean", "running_var")
            )
            scale = gamma / np.sqrt(variance + _BATCH_NORM_EPSILON)
            weight, bias = weight * scale[:, None, None, None], (bias - mean) * scale + beta
        pads = [weight.shape[2] // 2] * 4
        group = len(weight) if is_depthwise else 1
        return self.add_layer("Conv", x, weight, bias, pads=pads, strides=[stride] * 2, group=group)

    def add_normalized_conv(self, x: str, prefix: str) -> str:
        return self.add_conv(x, f"{prefix}.conv", f"{prefix}.bn")

    def add_block(self, x: str, prefix: str) -> str:
        """Add a residual block: four streams of 1 to 4 layers, weighted by one shared gate."""
        bottleneck = self.add_layer("Relu", self.add_normalized_conv(x, f"{prefix}.conv1"))
        total = ""
        for depth, letter in enumerate("abcd", 1):
            stream = bottleneck
            for index in range(depth):
                layer = f"{prefix}.conv2{letter}" + (f".{index}" if depth > 1 else "")
                stream = self.add_conv(stream, f"{layer}.conv1")
                stream = self.add_conv(stream, f"{layer}.conv2", f"{layer}.bn", is_depthwise=True)
                stream = self.add_layer("Relu", stream)
            gate = self.add_conv(self.add_layer("GlobalAveragePool", stream), f"{prefix}.gate.fc1")
            gate = self.add_conv(self.add_layer("Relu", gate), f"{prefix}.gate.fc2")
            stream = self.add_layer("Mul", stream, self.add_layer("Sigmoid", gate))
            total = self.add_layer("Add", total, stream) if total else stream
        if f"{prefix}.downsample.conv.weight" in self._state:
            x = self.add_normalized_conv(x, f"{prefix}.downsample")
        residual = self.add_normalized_conv(total, f"{prefix}.conv3")
        return self.add_layer("Relu", self.add_layer("Add", residual, x))
