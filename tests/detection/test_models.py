import functools
import hashlib
import json
import os
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest

from firmware_app.detection.build.download import DownloadError, RemoteFile, download_file
from firmware_app.detection.detector import Detector
from firmware_app.geometry import Box
from testing.coco import compute_ap50
from testing.scenes import draw_frame
from testing.signs import draw_stop_sign

CUSTOM_CFG = """[net]\nwidth=64\nheight=64\n
[convolutional]\nbatch_normalize=1\nfilters=8\nsize=3\nstride=2\npad=1\nactivation=mish
[convolutional]\nfilters=8\nsize=3\npad=1\nactivation=leaky
[shortcut]\nfrom=-2
[maxpool]\nsize=5\nstride=1
[route]\nlayers=-1,-2
[maxpool]\nsize=2\nstride=2
[upsample]\nstride=2
[convolutional]\nfilters=7\nsize=1\nactivation=linear
[yolo]\nmask=0\nanchors=10,14\nclasses=2\n"""
CUSTOM_WEIGHT_COUNT = (32 + 8 * 27) + (8 + 8 * 72) + (7 + 7 * 16)


@pytest.fixture
def build_custom_model(tmp_path, followcam):
    values = np.random.default_rng(0).normal(0, 0.15, CUSTOM_WEIGHT_COUNT).astype("<f4")
    values[8:16] = 1
    values[24:32] = 1
    (tmp_path / "n.weights").write_bytes(
        np.array([0, 2, 0, 0, 0], "<i4").tobytes() + values.tobytes()
    )
    (tmp_path / "n.cfg").write_bytes(b"\xef\xbb\xbf" + CUSTOM_CFG.replace("\n", "\r\n").encode())
    (tmp_path / "n.names").write_text("fox \r\n\r\nhen\r\n")
    cv2.imwrite("a.png", draw_frame())
    return functools.partial(
        followcam,
        "model",
        "build",
        "--name=own",
        "--cfg=n.cfg",
        "--weights=n.weights",
        "--names=n.names",
    )


def test_custom_network_outputs_agree_between_runtimes_and_precisions(build_custom_model):
    assert "add --images" in build_custom_model().output
    assert "int8.tflite" in build_custom_model("--images=.").output
    image = cv2.resize(draw_frame(), (96, 64))
    reference = Detector("own", "onnx", "float")._runtime.run(image)[0]
    for runtime, precision, tolerance in (
        ("tflite", "float", 1e-4),
        ("onnx", "int8", 0.03),
        ("tflite", "int8", 0.03),
    ):
        detector = Detector("own", runtime, precision)
        assert (
            np.abs(detector._runtime.run(image)[0] - reference).mean() < tolerance * reference.std()
        )
    assert detector.labels == ["fox", "hen"]


@pytest.mark.parametrize(
    ("file", "corrupt", "expected_message"),
    [
        ("n.weights", lambda data: data[:-40], "is truncated"),
        ("n.weights", lambda data: data + bytes(8), "8 bytes too many"),
        ("n.weights", lambda data: b"", "is truncated"),
        ("n.names", lambda data: b"fox", "1 names but the network has 2"),
        ("n.names", lambda data: data + b"\n" * (1 << 20), "over the limit of 1 MB"),
        ("n.cfg", lambda data: data.replace(b"classes=2", b"classes=3"), "8 filters just before"),
        (
            "n.cfg",
            lambda data: data.replace(b"upsample", b"lstm"),
            "[lstm] is not one of the supported",
        ),
        ("n.cfg", lambda data: data.replace(b"mish", b"swish"), "line 5"),
    ],
)
def test_invalid_file_is_reported_and_existing_model_is_retained(
    build_custom_model, tmp_path, file, corrupt, expected_message
):
    build_custom_model()
    (tmp_path / file).write_bytes(corrupt((tmp_path / file).read_bytes()))
    result = build_custom_model()
    assert result.exit_code == 1
    assert expected_message in result.output
    assert Detector("own").labels == ["fox", "hen"]


@pytest.mark.parametrize("option", ["--names", "--cfg"])
def test_unbounded_file_is_rejected(build_custom_model, option):
    assert "over the limit of 1 MB" in build_custom_model(option, "/dev/zero").output


@pytest.mark.parametrize("runtime", ["onnx", "tflite"])
def test_models_and_images_with_latin_1_names(build_custom_model, tmp_path, monkeypatch, runtime):
    monkeypatch.setenv("FOLLOWCAM_MODELS", str(tmp_path / os.fsdecode(b"mod\xe8les")))
    assert build_custom_model().exit_code == 0
    name = shutil.copy("a.png", os.fsdecode(b"caf\xe9.png"))
    command = [sys.executable, "-m", "firmware_app", "detect", name, "--model=own", "--runtime"]
    assert subprocess.check_output([*command, runtime], text=True).startswith("caf")
    assert json.loads(subprocess.check_output([*command, runtime, "--json"]))["image"] == name


def test_onnxruntime_telemetry_is_disabled_before_import():
    script = (
        "import os, sys, firmware_app\n"
        "print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith("ORT_")}
    assert subprocess.check_output([sys.executable, "-c", script], env=env) == b"1 False\n"


@pytest.mark.parametrize("served", [b"weigh", b"weightz", b"weights and more", None])
def test_a_bad_download_leaves_no_file(serve_directory, tmp_path, served):
    if served:
        (tmp_path / "w").write_bytes(served)
    remote = RemoteFile(
        url=f"{serve_directory(tmp_path)}/w",
        size_bytes=7,
        sha256=hashlib.sha256(b"weights").hexdigest(),
    )
    with pytest.raises(DownloadError, match="--from DIR"):
        download_file(remote, tmp_path / "into")
    assert not list((tmp_path / "into").iterdir())


def test_download_build_and_detect(shared, serve_directory, followcam):
    assert "Run `followcam model build`" in followcam("detect", "a.png").output
    assert (
        followcam("model", "build", "--mirror", serve_directory(shared / "models")).exit_code == 0
    )
    result = followcam("model", "build")  # the detector needs no second download
    assert result.exit_code == 0
    assert "by colour only" in result.output.splitlines()[-1]  # the mirror has no checkpoint
    cv2.imwrite("a.png", draw_frame((draw_stop_sign(), Box(200, 100, 90, 90))))
    result = followcam("detect", "missing.jpg", "a.png", "--json")
    line = json.loads(result.stdout)
    assert (result.exit_code, line["image"], line["detections"][0]["class"]) == (
        1,
        "a.png",
        "stop sign",
    )
    assert Box(*line["detections"][0]["box"]).iou(Box(200, 100, 90, 90)) > 0.7
    assert "missing.jpg is not a file" in result.stderr


@pytest.fixture(scope="module")
def load_float_detector():
    """A factory for float detectors, which share a cache of network outputs by input image."""
    outputs = {}

    def load_detector(runtime):
        detector = Detector(runtime=runtime, precision="float")
        run_network = detector._runtime.run

        def run_cached(image):
            if (key := (runtime, hashlib.sha256(image).digest())) not in outputs:
                outputs[key] = [output.copy() for output in run_network(image)]
            return [output.copy() for output in outputs[key]]

        detector._runtime = detector._runtime._replace(run=run_cached)
        return detector

    yield load_detector
    outputs.clear()


@pytest.mark.xdist_group("coco")
@pytest.mark.parametrize("runtime", ["onnx", pytest.param("tflite", marks=pytest.mark.slow)])
def test_float_matches_opencvs_darknet_reader(shared, model, load_float_detector, runtime):
    detector = load_float_detector(runtime)
    for name, expected in json.loads(
        (shared / "models/reference-detections.json").read_text()
    ).items():
        image = cv2.imread(str(shared / "data/coco/images/val2017" / name))
        detections = [
            [detector.labels.index(label), score, *np.divide(box, image.shape[1::-1] * 2)]
            for label, score, box, _ in detector.detect(image, 0.3)
        ]
        assert detections == [pytest.approx(row, abs=0.003) for row in expected]


@pytest.mark.xdist_group("coco")
def test_int8_is_within_two_points_of_float(shared, model, load_float_detector):
    reference = compute_ap50(load_float_detector("onnx"), shared / "data/coco")
    assert reference == pytest.approx(0.471, abs=0.005)
    for runtime in ("onnx", "tflite"):
        assert (
            compute_ap50(Detector(runtime=runtime, precision="int8"), shared / "data/coco")
            > reference - 0.02
        )


def test_region_detections_are_in_frame_coordinates(model):
    frame = draw_frame((draw_stop_sign(), sign := Box(380, 250, 60, 60)))
    assert Detector().detect_region(frame, Box(330, 200, 400, 400), 0.2, 0.5)[0].box.iou(sign) > 0.7
    assert Detector().detect_region(frame, Box(900, 0, 10, 10), 0.2, 0.5) == []


def test_gpu_selects_float_model_and_description_names_actual_provider(model, monkeypatch):
    assert "int8 on onnx (CPUExecutionProvider)" in Detector().description
    monkeypatch.setattr(
        "firmware_app.detection.detector.list_gpu_providers", lambda: ["CUDAExecutionProvider"]
    )
    assert "float on onnx (CPUExecutionProvider)" in Detector().description
