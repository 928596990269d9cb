"""Builds float and int8 models for every installed runtime from Darknet files."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from firmware_app.detection.build.darknet import Network, read_names, read_network
from firmware_app.detection.build.download import RemoteFile, download_file
from firmware_app.detection.build.onnx_graph import to_onnx
from firmware_app.detection.build.quantize import QuantizationParams, Ranges, plan_quantization
from firmware_app.detection.build.ranges import measure_ranges
from firmware_app.detection.runtimes import list_installed_runtimes
from firmware_app.detection.store import ModelCard, get_model_directory, save_model
from firmware_app.errors import FollowcamError, suggest_names
from firmware_app.files import PACKAGE_DATA_DIRECTORY
from firmware_app.geometry import Image


class DarknetFiles(NamedTuple):
    """The paths of a Darknet model's three files."""

    cfg: Path
    weights: Path
    names: Path


class PublishedModel(BaseModel):
    """A detector's entry in models/sources.json."""

    cfg: RemoteFile
    weights: RemoteFile
    names: RemoteFile

    def get_paths(self, directory: Path) -> DarknetFiles:
        return DarknetFiles(*(directory / f.name for f in (self.cfg, self.weights, self.names)))


def _read_sources() -> dict[str, PublishedModel]:
    entries = json.loads((PACKAGE_DATA_DIRECTORY / "models/sources.json").read_bytes())
    return {name: PublishedModel(**entry) for name, entry in entries.items() if "cfg" in entry}


def fetch_published_files(
    name: str, directory: Path | None, mirror: str | None = None
) -> DarknetFiles:
    """Locate a published model's files in `directory`, or download them. Verify the weights."""
    sources = _read_sources()
    if name not in sources:
        raise FollowcamError(
            f"No published model is called {name!r}. {suggest_names(name, sources)} "
            "For a model of your own, give --cfg, --weights and --names."
        )
    source = sources[name]
    if directory is None:
        directory = get_model_directory(name) / "darknet"
        for remote in (source.cfg, source.names, source.weights):
            download_file(remote, directory, mirror)
    files = source.get_paths(directory)
    for path in files:
        if not path.is_file():
            expected_names = ", ".join(path.name for path in files)
            raise FollowcamError(f"{path} is missing. The directory must contain {expected_names}.")
    if not source.weights.matches(files.weights):
        size = files.weights.stat().st_size
        expected_size = source.weights.size_bytes
        problem = "is truncated" if size < expected_size else "has the wrong checksum"
        raise FollowcamError(
            f"{files.weights} {problem} ({size:,} bytes, expected {expected_size:,}). Copy it "
            "again. For weights of your own, give --cfg, --weights and --names."
        )
    return files


def find_shipped_ranges(files: DarknetFiles) -> Ranges | None:
    """Return the int8 ranges in models/ that were measured on `files.weights`, if any."""
    for name, source in _read_sources().items():
        path = PACKAGE_DATA_DIRECTORY / f"models/{name}.ranges.json"
        if path.is_file() and source.weights.matches(files.weights):
            ranges: Ranges = json.loads(path.read_bytes())
            return ranges
    return None


def _read_labels(path: Path, network: Network) -> list[str]:
    labels = read_names(path)
    if len(labels) != network.classes:
        raise FollowcamError(
            f"{path} has {len(labels)} names but the network has {network.classes} classes. "
            "Give the names that it was trained with, one per line."
        )
    return labels


def build_model(name: str, files: DarknetFiles, images: Iterable[Image] | None) -> list[Path]:
    """Build and store model `name`, and return the paths written.

    The int8 ranges are measured on `images`, or else are the shipped ones. With neither, only float
    models are built.
    """
    network = read_network(files.cfg, files.weights)
    card = ModelCard(
        width_px=network.width_px,
        height_px=network.height_px,
        labels=_read_labels(files.names, network),
        heads=list(network.heads.values()),
    )
    ranges = find_shipped_ranges(files) if images is None else measure_ranges(network, images)
    plans = {"float": {}, "int8": plan_quantization(network, ranges)} if ranges else {"float": {}}
    writers: dict[str, Callable[[Network, Mapping[str, QuantizationParams]], bytes]] = {
        "onnx": to_onnx
    }
    if "tflite" in list_installed_runtimes():
        from firmware_app.detection.build.tflite_graph import to_tflite

        writers["tflite"] = to_tflite
    contents = {
        f"{precision}.{runtime}": write(network, quantization)
        for runtime, write in writers.items()
        for precision, quantization in plans.items()
    }
    if ranges:
        rows = ",\n".join(
            f'  "{key}": {json.dumps(value_range)}' for key, value_range in ranges.items()
        )
        contents["ranges.json"] = f"{{\n{rows}\n}}\n".encode()
    return save_model(name, card, contents)
