"""The re-identification model: checkpoint reading, conversion, building and embeddings."""

import hashlib
import io
import itertools
import os
import pickle
import re
import sys
import types
import zipfile
from collections import OrderedDict
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest

from firmware_app.detection.build import reid_builder
from firmware_app.detection.build.download import RemoteFile
from firmware_app.detection.build.reid_builder import EXPORT_FILE, try_build_embedder
from firmware_app.detection.build.torch_checkpoint import read_state_dict
from firmware_app.detection.embedder import PersonEmbedder, load_embedder
from firmware_app.detection.store import find_embedder_path
from firmware_app.diagnostics.checks import check_embedder
from firmware_app.errors import FollowcamError
from firmware_app.geometry import Box, get_image_bounds

BUILD_COMMAND = "model", "build", "--name", "osnet-x0.25"
IMAGE = cv2.resize(np.random.default_rng(0).integers(0, 256, (8, 4, 3), np.uint8), (128, 256))
both_formats = pytest.mark.parametrize("is_zip", [False, True], ids=["legacy", "zip"])


def serialize_checkpoint(state, is_zip, offset=1):
    """Emulate `torch.save`. Each array is stored in column-major order after one unused element."""
    torch = types.ModuleType("torch")
    torch._utils = types.ModuleType("torch._utils")
    for module, name in (
        (torch, "FloatStorage"),
        (torch, "LongStorage"),
        (torch._utils, "_rebuild_tensor_v2"),
    ):
        setattr(module, name, type(name, (), {"__module__": module.__name__}))
    storages = {}

    class Pickler(pickle.Pickler):
        def reducer_override(self, value):
            if not isinstance(value, np.ndarray):
                return NotImplemented
            key = str(len(storages))
            storages[key] = np.insert(value.ravel("F"), 0, 0)
            kind = torch.FloatStorage if value.dtype == np.float32 else torch.LongStorage
            strides = tuple(stride // value.itemsize for stride in value.copy("F").strides)
            storage = types.SimpleNamespace(id=("storage", kind, key, "cuda:0", value.size + 1))
            return torch._utils._rebuild_tensor_v2, (storage, offset, value.shape, strides, False)

        def persistent_id(self, value):
            return value.id if isinstance(value, types.SimpleNamespace) else None

    file = io.BytesIO()
    with mock.patch.dict(sys.modules, {"torch": torch, "torch._utils": torch._utils}):
        Pickler(file, 2).dump(state)
    if is_zip:
        with zipfile.ZipFile(output := io.BytesIO(), "w") as archive:
            archive.writestr("model/data.pkl", file.getvalue())
            for key, values in storages.items():
                archive.writestr(f"model/data/{key}", values.tobytes())
        return output.getvalue()
    header = [pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, {})]
    data = [values.size.to_bytes(8, "little") + values.tobytes() for values in storages.values()]
    return b"".join([*header, file.getvalue(), pickle.dumps(list(storages), 2), *data])


@pytest.fixture(scope="module")
def state_dict(shared):
    """The ONNX export's weights under torchreid's keys, with random batch norms factored out."""
    graph = onnx.load(shared / "models" / EXPORT_FILE).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    state = OrderedDict((key, value) for key, value in constants.items() if "::" not in key)
    generator = np.random.default_rng(0)
    for node in graph.node:
        if node.op_type == "Conv" and node.input[1] not in state:
            # /conv2/conv2.0/conv1/conv/Conv_output_0 is the module conv2.0.conv1.conv.
            prefix = re.sub(r"([^/]+)/(?=\1\.)", "", node.output[0]).split("/")[1:-1]
            weight, bias = (constants[name] for name in node.input[1:])
            gamma, mean, variance = generator.uniform(0.5, 2, (3, len(bias))).astype(np.float32)
            scale = gamma / np.sqrt(variance + 1e-5)
            state[".".join([*prefix, "weight"])] = weight / scale[:, None, None, None]
            for name, value in (
                ("weight", gamma),
                ("bias", bias + mean * scale),
                ("running_mean", mean),
                ("running_var", variance),
            ):
                state[".".join([*prefix[:-1], "bn", name])] = value
    return state


@pytest.fixture(scope="module")
def embedder(shared):
    return PersonEmbedder(reid_builder.prepare_model(onnx.load(shared / "models" / EXPORT_FILE)))


@both_formats
def test_checkpoint_round_trip(is_zip):
    weight = np.arange(6, dtype=np.float32).reshape(2, 3)
    state = OrderedDict({"module.weight": weight, "count": np.array(7, np.int64)})
    for checkpoint in (state, {"state_dict": state, "epoch": 3}):
        tensors = read_state_dict(serialize_checkpoint(checkpoint, is_zip))
        assert {key: value.tolist() for key, value in tensors.items()} == {
            "weight": weight.tolist(),
            "count": 7,
        }


@both_formats
def test_malicious_pickle_is_rejected_without_execution(is_zip):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    for content in (serialize_checkpoint({"weight": Payload()}, is_zip), pickle.dumps(Payload())):
        with pytest.raises(pickle.UnpicklingError, match="mkdir is not allowed"):
            read_state_dict(content)
    assert not Path("executed").exists()


@pytest.mark.parametrize("offset", [-1, 2])
def test_tensor_outside_its_storage_is_rejected(offset):
    with pytest.raises(ValueError, match=r"buffer|offset"):
        read_state_dict(serialize_checkpoint({"weight": np.ones(4, np.float32)}, False, offset))


def test_downloaded_checkpoint_matches_the_onnx_export(
    shared, state_dict, serve_directory, followcam, monkeypatch, tmp_path
):
    content = serialize_checkpoint(state_dict, is_zip=False)
    (tmp_path / "osnet.pth").write_bytes(content)
    source = RemoteFile(
        url="http://127.0.0.1:1/osnet.pth",
        size_bytes=len(content),
        sha256=hashlib.sha256(content).hexdigest(),
    )
    monkeypatch.setattr(reid_builder, "read_checkpoint_source", lambda: source)
    monkeypatch.setenv("FOLLOWCAM_MIRROR", serve_directory(tmp_path))
    assert "Built" in followcam(*BUILD_COMMAND).output
    assert "Kept" in followcam(*BUILD_COMMAND).output
    assert "Built" in followcam(*BUILD_COMMAND, "--from", tmp_path).output

    rgb = (IMAGE[..., ::-1] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    session = onnxruntime.InferenceSession(shared / "models" / EXPORT_FILE)
    expected = session.run(None, {"images": rgb.transpose(2, 0, 1)[None].astype(np.float32)})[0][0]
    embedding = load_embedder().compute_embedding(IMAGE, get_image_bounds(IMAGE))
    assert embedding == pytest.approx(expected / np.linalg.norm(expected), abs=1e-4)


def test_checkpoint_with_the_wrong_checksum_is_rejected(followcam, serve_directory, tmp_path):
    source = reid_builder.read_checkpoint_source()
    (tmp_path / source.name).write_bytes(bytes(source.size_bytes))
    for options in (("--from", tmp_path), ("--mirror", serve_directory(tmp_path))):
        result = followcam(*BUILD_COMMAND, *options)
        assert result.exit_code == 1
        assert "wrong size or SHA-256" in result.output
    assert load_embedder() is None


@pytest.mark.parametrize(
    ("export", "reason"),
    [(None, "contains neither"), (b"", "does not run"), (b"x", "does not run")],
)
def test_unavailable_model_gives_one_line_of_advice(tmp_path, export, reason):
    if export is not None:
        (tmp_path / EXPORT_FILE).write_bytes(export)
    (line,) = try_build_embedder(tmp_path).splitlines()
    assert re.search(f"{reason}.*by colour only.*followcam model build", line)
    assert check_embedder().level == "note"


def test_corrupt_model_is_reported_and_rebuilt(shared):
    try_build_embedder(shared / "models")
    path = find_embedder_path()
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(FollowcamError, match=r"does not load.*model build"):
        load_embedder()
    assert check_embedder().level == "PROBLEM"
    assert "Cannot download" in try_build_embedder(None, os.environ["FOLLOWCAM_MIRROR"])
    try_build_embedder(shared / "models")
    assert check_embedder().level == "ok"
    with mock.patch("firmware_app.detection.embedder.can_import_onnxruntime", return_value=False):
        assert load_embedder() is None


def test_service_model_is_the_fallback(shared, monkeypatch, tmp_path):
    try_build_embedder(shared / "models")
    expected = find_embedder_path()
    monkeypatch.setattr("firmware_app.detection.store.SERVICE_MODELS", expected.parents[1])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("FOLLOWCAM_MODELS")
    assert find_embedder_path() == expected


def test_box_is_clipped_and_greyscale_is_accepted(embedder):
    grey = cv2.cvtColor(IMAGE, cv2.COLOR_BGR2GRAY)
    expected = embedder.compute_embedding(cv2.merge([grey] * 3), get_image_bounds(IMAGE))
    assert embedder.compute_embedding(grey, Box(-50, -50, 900, 900)) == pytest.approx(expected)
    for box in (Box(500, 500, 10, 10), Box(-50, -50, 10, 10), Box(5.2, 5.2, 0, 0)):
        embedding = embedder.compute_embedding(IMAGE, box)
        assert (embedding.shape, embedding.dtype) == ((512,), np.float32)
        assert np.linalg.norm(embedding) == pytest.approx(1)


def test_same_person_is_more_similar_than_different_people(shared, embedder):
    directory = shared / "data/clips/TUD-Campus"
    rows = np.loadtxt(directory / "gt.txt", delimiter=",")
    boxes = {(int(row[0]), int(row[1])): Box(*row[2:6]) for row in rows}
    capture = cv2.VideoCapture(str(directory / "video.mp4"))
    frames = [capture.read()[1] for _ in range(7)]
    before, after = (
        np.array([embedder.compute_embedding(frames[n - 1], boxes[n, i]) for i in (1, 2, 3)])
        for n in (1, 7)
    )
    similarities = before @ after.T
    different = [similarities[pair] for pair in itertools.permutations(range(3), 2)]
    assert similarities.diagonal().min() > max(different) + 0.1
