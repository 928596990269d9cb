"""Compares the detector's accuracy and single-thread CPU time with OpenCV 4's Darknet reader.

It also checks full YOLOv4 against that reader, on random weights. Needs OpenCV 4.
"""

import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from firmware_app.association.frames import RegisteredFrame
from firmware_app.association.scheduler import create_request
from firmware_app.detection.build import darknet
from firmware_app.detection.build.onnx_graph import to_onnx
from firmware_app.detection.build.tflite_graph import to_tflite
from firmware_app.detection.detector import Detector
from firmware_app.detection.runtimes import load_onnx, load_tflite
from firmware_app.evaluation.report import format_table
from firmware_app.geometry import Box
from testing.coco import compute_ap50
from testing.dataset_paths import SHARED_DIRECTORY

MODELS = SHARED_DIRECTORY / "models"


def measure_cpu_ms(function) -> float:
    function()
    start_s = time.process_time()
    for _ in range(30):
        function()
    return 1e3 * (time.process_time() - start_s) / 30


def write_random_weights(cfg: Path, path: Path) -> None:
    """Write Darknet weights, scaled so that activations neither vanish nor explode."""
    rng = np.random.default_rng(0)
    channels = []
    blocks = [np.array([0, 2, 0, 0, 0], "<i4")]
    for layer in darknet._read_sections(cfg)[1:]:
        inputs = channels[-1] if channels else 3
        outputs = inputs
        if layer.kind == "route":
            outputs = sum(channels[int(index)] for index in layer.get_floats("layers"))
        elif layer.kind == "convolutional":
            outputs = layer.get_int("filters")
            fan_in = inputs * layer.get_int("size") ** 2
            # Biases; then scales, means and variances; then kernels.
            ranges = [
                (-0.1, 0.1),
                *[(0.6, 1), (-0.1, 0.1), (0.8, 1.2)] * layer.get_int("batch_normalize", "0"),
            ]
            values = [rng.uniform(*limits, outputs) for limits in ranges] + [
                rng.normal(0, 1.3 / fan_in**0.5, outputs * fan_in)
            ]
            blocks += [block.astype("<f4") for block in values]
        channels.append(outputs)
    path.write_bytes(b"".join(block.tobytes() for block in blocks))


def check_full_yolov4(image: np.ndarray) -> str:
    with tempfile.TemporaryDirectory() as directory:
        cfg = MODELS / "yolov4.cfg"
        weights = Path(directory, "w")
        tflite = Path(directory, "m.tflite")
        write_random_weights(cfg, weights)
        network = darknet.read_network(cfg, weights)
        resized = cv2.resize(image, (256, 256))
        reader = cv2.dnn.readNetFromDarknet(str(cfg), str(weights))
        reader.setInput(cv2.dnn.blobFromImage(resized, 1 / 255, swapRB=True))
        expected = [
            out[0].transpose(1, 2, 0)
            for out in reader.forward([n.replace("conv", "conv_") for n in network.heads])
        ]
        tflite.write_bytes(to_tflite(network, {}))
        runtimes = {"onnx": load_onnx(to_onnx(network, {}), 1), "tflite": load_tflite(tflite, 1)}
        max_errors = {
            name: max(
                np.abs(a - b).max() / b.std()
                for a, b in zip(runtime.run(resized), expected, strict=True)
            )
            for name, runtime in runtimes.items()
        }
        assert max(max_errors.values()) < 0.01, max_errors
        return (
            f"Full YOLOv4 ({weights.stat().st_size:,} bytes): maximum error over the "
            f"outputs' standard deviation {max(max_errors.values()):.1e}"
        )


def main() -> None:
    image = cv2.imread(str(SHARED_DIRECTORY / "data/coco/images/val2017/000000000139.jpg"))
    reader = cv2.dnn.DetectionModel(
        str(MODELS / "yolov4-tiny.weights"), str(MODELS / "yolov4-tiny.cfg")
    )
    reader.setInputParams(1 / 255, (416, 416), swapRB=True)
    rows = [
        [
            f"OpenCV {cv2.__version__}",
            "-",
            f"{measure_cpu_ms(lambda: reader.detect(image, 0.3, 0.45)):.1f}",
            "-",
        ]
    ]
    region_request = create_request(RegisteredFrame(image, 0.0), "apce", Box(300, 150, 60, 140))
    for runtime, precision in (("onnx", "float"), ("onnx", "int8"), ("tflite", "int8")):
        detector = Detector(runtime=runtime, precision=precision)
        times = (
            measure_cpu_ms(lambda d=detector: d.detect(image, 0.3)),
            measure_cpu_ms(lambda d=detector: d.process_request(region_request)),
        )
        rows.append(
            [
                f"{runtime} {precision}",
                f"{compute_ap50(detector, SHARED_DIRECTORY / 'data/coco'):.3f}",
                *(f"{ms:.1f}" for ms in times),
            ]
        )
    print(
        format_table(
            ["YOLOv4-tiny", "AP50", "Whole frame at 416, ms", "First region after drift, ms"], rows
        )
    )
    print(check_full_yolov4(image))


if __name__ == "__main__":
    main()
