"""Exports a network as an ONNX model whose input is one uint8 BGR image of any size."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from firmware_app.detection.build.darknet import INPUT_TENSOR, LEAKY_SLOPE, Network, Op
from firmware_app.detection.build.quantize import QuantizationParams, quantize_conv

# x86 without VNNI adds pairs of 8-bit products in 16 bits, which overflows with 8-bit weights.
_MAX_WEIGHT_CODE = 63


def to_onnx(
    network: Network, quantization: Mapping[str, QuantizationParams], outputs: Sequence[str] = ()
) -> bytes:
    """Serialize `network`, in float if `quantization` is empty.

    The model's outputs are the tensors named in `outputs`, or else the network's, in NHWC layout.
    """
    graph = OnnxGraph(quantization)
    # TensorRT, which runs the float model, accepts uint8 only as the input of a TrackedObjects.
    pixels = (
        "pixels"
        if quantization
        else graph.add_node("Cast", ["pixels"], "levels", to=TensorProto.FLOAT)
    )
    planar = graph.add_node("Transpose", [pixels], "planar", perm=[0, 3, 1, 2])
    if quantization:
        graph.add_dequantize(planar, INPUT_TENSOR, np.float32(1 / 255), np.uint8(0))
    else:
        graph.add_node("Mul", [planar, np.float32(1 / 255)], INPUT_TENSOR)
    for op in network.ops:
        graph.add_op(op)
    results = [
        graph.add_node("Transpose", [name], f"{name}.out", perm=[0, 2, 3, 1])
        for name in outputs or network.outputs
    ]
    graph_proto = helper.make_graph(
        graph.nodes,
        "yolo",
        [helper.make_tensor_value_info("pixels", TensorProto.UINT8, [1, "height", "width", 3])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 4) for name in results],
        graph.constants,
    )
    model = helper.make_model(
        graph_proto, opset_imports=[helper.make_opsetid("", 13)], ir_version=8
    )
    return bytes(model.SerializeToString())


class OnnxGraph:
    """Builds a QDQ graph: onnxruntime fuses its quantize/dequantize pairs into int8 kernels."""

    def __init__(self, quantization: Mapping[str, QuantizationParams]) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._quantization = quantization

    def add_node(self, kind: str, inputs: list[Any], name: str, **attributes: Any) -> str:
        """Append a node. Each input is a tensor name, or an array that becomes a constant."""
        names = []
        for index, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{name}.{index}")
            if not isinstance(value, str):
                self.constants.append(numpy_helper.from_array(np.asarray(value), names[-1]))
        self.nodes.append(helper.make_node(kind, names, [name], **attributes))
        return name

    def add_dequantize(self, codes: Any, name: str, scale: Any, zero_point: Any) -> str:
        return self.add_node("DequantizeLinear", [codes, scale, zero_point], name, axis=0)

    def add_op(self, op: Op) -> None:
        params = self._quantization.get(op.name)
        if params is None:
            self._add_float_op(op, op.name)
            return
        scale = np.float32(params.scale)
        zero_point = np.uint8(params.zero_point)
        unquantized = self._add_float_op(op, f"{op.name}.exact")
        codes = self.add_node(
            "QuantizeLinear", [unquantized, scale, zero_point], f"{op.name}.codes"
        )
        self.add_dequantize(codes, op.name, scale, zero_point)

    def _add_float_op(self, op: Op, name: str) -> str:
        source = op.inputs[0]
        strides = [op.stride] * 2
        match op.kind:
            case "conv":
                inputs = [source, *self._add_conv_constants(op)]
                return self.add_node("Conv", inputs, name, strides=strides, pads=[op.pad] * 4)
            case "leaky":
                return self.add_node("LeakyRelu", [source], name, alpha=LEAKY_SLOPE)
            case "mish":
                softplus = self.add_node("Softplus", [source], f"{name}.soft")
                return self.add_node(
                    "Mul", [source, self.add_node("Tanh", [softplus], f"{name}.tanh")], name
                )
            case "add":
                return self.add_node("Add", list(op.inputs), name)
            case "concat":
                return self.add_node("Concat", list(op.inputs), name, axis=1)
            case "split":
                span = [op.stride * op.channels], [(op.stride + 1) * op.channels], [1]
                return self.add_node("Slice", [source, *np.array(span, np.int64)], name)
            case "pool":
                start_pad = (op.size - 1) // 2
                pads = [start_pad] * 2 + [max(op.size - op.stride - start_pad, 0)] * 2
                shape = [op.size] * 2
                return self.add_node(
                    "MaxPool", [source], name, kernel_shape=shape, strides=strides, pads=pads
                )
            case "upsample":
                return self.add_node(
                    "Resize",
                    [source, "", np.array([1, 1, *strides], np.float32)],
                    name,
                    coordinate_transformation_mode="asymmetric",
                    nearest_mode="floor",
                )

    def _add_conv_constants(self, op: Op) -> list[Any]:
        if op.name not in self._quantization:
            return [op.weights, op.bias]
        source = self._quantization[op.inputs[0]]
        codes, scales, bias = quantize_conv(op, source, _MAX_WEIGHT_CODE)
        zero_points = np.zeros(len(scales), np.int8)
        bias_scales = scales * np.float32(source.scale)
        return [
            self.add_dequantize(codes, f"{op.name}.weights", scales, zero_points),
            self.add_dequantize(bias, f"{op.name}.bias", bias_scales, zero_points.astype(np.int32)),
        ]
