"""Exports a network as a TFLite model whose input is one uint8 BGR image of any size."""

from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from firmware_app.detection.build.darknet import INPUT_TENSOR, LEAKY_SLOPE, Network, Op
from firmware_app.detection.build.quantize import QuantizationParams, quantize_conv

_INPUT_PARAMS = QuantizationParams(1 / 255, 0)


def to_tflite(network: Network, quantization: Mapping[str, QuantizationParams]) -> bytes:
    """Serialize `network`, in float if `quantization` is empty."""
    graph = _TfliteGraph(quantization)
    pixels = graph.add_tensor(
        [1, network.height_px, network.width_px, 3], "uint8", [_INPUT_PARAMS.scale], 0
    )
    graph.tensor_indices[INPUT_TENSOR] = graph.add_operator(
        "QUANTIZE" if quantization else "DEQUANTIZE", [pixels], quantization.get(INPUT_TENSOR)
    )
    for op in network.ops:
        graph.tensor_indices[op.name] = graph.add_op(op)
    outputs = [
        graph.add_operator("DEQUANTIZE", [graph.tensor_indices[name]], None)
        if name in quantization
        else graph.tensor_indices[name]
        for name in network.outputs
    ]
    return graph.serialize(pixels, outputs)


def _set_fields(table: Any, **fields: Any) -> Any:
    for name, value in fields.items():
        setattr(table, name, value)
    return table


class _TfliteGraph:
    """Builds a TFLite flatbuffer. Tensors are referred to by index."""

    def __init__(self, quantization: Mapping[str, QuantizationParams]) -> None:
        self.tensor_indices: dict[str, int] = {}
        self._quantization = quantization
        self._tensors: list[Any] = []
        self._operators: list[Any] = []
        self._buffers: list[Any] = [schema.BufferT()]
        self._kinds: list[str] = []

    def add_tensor(self, shape: Any, dtype: str, scales: Any = (), zero_point: int = 0) -> int:
        kind = getattr(schema.TensorType, dtype.upper())
        name = f"t{len(self._tensors)}"
        tensor = _set_fields(schema.TensorT(), shape=list(shape), type=kind, name=name)
        if len(scales):
            tensor.quantization = _set_fields(
                schema.QuantizationParametersT(),
                scale=list(scales),
                zeroPoint=[zero_point] * len(scales),
            )
        self._tensors.append(tensor)
        return len(self._tensors) - 1

    def add_constant(self, values: Any, scales: Any = ()) -> int:
        index = self.add_tensor(values.shape, values.dtype.name, scales)
        self._tensors[index].buffer = len(self._buffers)
        self._buffers.append(
            _set_fields(schema.BufferT(), data=np.frombuffer(values.tobytes(), "u1"))
        )
        return index

    def add_operator(
        self,
        kind: str,
        inputs: list[int],
        params: QuantizationParams | None,
        table: str = "",
        **options: Any,
    ) -> int:
        """Add an operator and return its first output. The interpreter infers the shapes."""
        # TFLite's codes are signed.
        layout = ("int8", [params.scale], params.zero_point - 128) if params else ("float32", [], 0)
        outputs = [self.add_tensor([1] * 4, *layout) for _ in range(options.get("numSplits", 1))]
        if kind not in self._kinds:
            self._kinds.append(kind)
        operator = _set_fields(
            schema.OperatorT(), opcodeIndex=self._kinds.index(kind), inputs=inputs, outputs=outputs
        )
        if table:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
            operator.builtinOptions = _set_fields(getattr(schema, f"{table}OptionsT")(), **options)
        self._operators.append(operator)
        return outputs[0]

    def add_op(self, op: Op) -> int:
        inputs = [self.tensor_indices[name] for name in op.inputs]
        params = self._quantization.get(op.name)
        match op.kind:
            case "conv":
                return self._add_conv(op, inputs[0], params)
            case "leaky":
                return self.add_operator(
                    "LEAKY_RELU", inputs, params, "LeakyRelu", alpha=LEAKY_SLOPE
                )
            case "mish":
                return self._add_mish(inputs[0], params)
            case "add":
                return self.add_operator("ADD", inputs, params, "Add")
            case "concat":
                return self.add_operator("CONCATENATION", inputs, params, "Concatenation", axis=3)
            case "split":
                inputs = [self.add_constant(np.array(3, np.int32)), *inputs]
                return (
                    self.add_operator("SPLIT", inputs, params, "Split", numSplits=op.size)
                    + op.stride
                )
            case "pool":
                window = {"filterWidth": op.size, "filterHeight": op.size}
                strides = {"strideW": op.stride, "strideH": op.stride}
                return self.add_operator(
                    "MAX_POOL_2D", inputs, params, "Pool2D", **window, **strides
                )
            case "upsample":
                # TFLite's resize needs a fixed size, so apply depth-to-space to copied channels.
                copies = inputs * op.stride**2
                stacked = self.add_operator(
                    "CONCATENATION", copies, params, "Concatenation", axis=3
                )
                return self.add_operator(
                    "DEPTH_TO_SPACE", [stacked], params, "DepthToSpace", blockSize=op.stride
                )

    def _add_conv(self, op: Op, source: int, params: QuantizationParams | None) -> int:
        source_params = self._quantization.get(op.inputs[0])
        is_same_padding = op.stride == 1 and 2 * op.pad + 1 == op.size
        if op.pad and not is_same_padding:  # with a stride, SAME pads only the right and bottom
            paddings = np.array([[0, 0], [op.pad] * 2, [op.pad] * 2, [0, 0]], np.int32)
            source = self.add_operator("PAD", [source, self.add_constant(paddings)], source_params)
        if params and source_params:
            codes, scales, bias_codes = quantize_conv(op, source_params, 127)
            weights = self.add_constant(codes.transpose(0, 2, 3, 1), scales)
            bias = self.add_constant(bias_codes, scales * np.float32(source_params.scale))
        else:
            source = self.add_operator("DEQUANTIZE", [source], None) if source_params else source
            weights = self.add_constant(op.weights.transpose(0, 2, 3, 1))
            bias = self.add_constant(op.bias)
        padding = schema.Padding.SAME if is_same_padding else schema.Padding.VALID
        options = {"padding": padding, "strideW": op.stride, "strideH": op.stride}
        return self.add_operator("CONV_2D", [source, weights, bias], params, "Conv2D", **options)

    def _add_mish(self, source: int, params: QuantizationParams | None) -> int:
        """x (1 - s^2) / (1 + s^2) with s = 1 - sigmoid(x), in float: TFLite has no Mish."""
        x = self.add_operator("DEQUANTIZE", [source], None) if params else source
        one = self.add_constant(np.ones(1, np.float32))
        s = self.add_operator("SUB", [one, self.add_operator("LOGISTIC", [x], None)], None, "Sub")
        square = self.add_operator("MUL", [s, s], None, "Mul")
        numerator = self.add_operator("SUB", [one, square], None, "Sub")
        denominator = self.add_operator("ADD", [one, square], None, "Add")
        result = self.add_operator(
            "MUL", [x, self.add_operator("DIV", [numerator, denominator], None, "Div")], None, "Mul"
        )
        return self.add_operator("QUANTIZE", [result], params) if params else result

    def serialize(self, source: int, outputs: list[int]) -> bytes:
        codes = [
            _set_fields(
                schema.OperatorCodeT(), builtinCode=code, deprecatedBuiltinCode=min(code, 127)
            )
            for code in (getattr(schema.BuiltinOperator, kind) for kind in self._kinds)
        ]
        subgraph = _set_fields(schema.SubGraphT(), tensors=self._tensors, operators=self._operators)
        _set_fields(subgraph, inputs=[source], outputs=outputs)
        model = _set_fields(schema.ModelT(), version=3, operatorCodes=codes, subgraphs=[subgraph])
        model.buffers = self._buffers
        builder = flatbuffers.Builder(sum(len(b.data) for b in self._buffers[1:]) + (1 << 20))
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())
