"""Building models: downloading, Darknet parsing, int8 quantization, export and ONNX import."""
