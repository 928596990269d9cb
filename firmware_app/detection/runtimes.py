"""Loads a model into onnxruntime or LiteRT, behind one interface."""

import logging
import platform
import subprocess
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from firmware_app.errors import FollowcamError
from firmware_app.files import open_utf8_alias
from firmware_app.geometry import Floats, Image

log = logging.getLogger(__name__)
_OFFLINE_CORES = Path("/sys/devices/system/cpu/offline")
_CPU = "CPUExecutionProvider"
_GPU_PROVIDERS = ("TensorrtExecutionProvider", "CUDAExecutionProvider")


class Runtime(NamedTuple):
    """A loaded network."""

    run: Callable[[Image], list[Floats]]  # from an input image to each output tensor
    device: str  # the execution provider in use


def list_installed_runtimes() -> list[str]:
    return ["onnx", "tflite"] if find_spec("ai_edge_litert") else ["onnx"]


@cache
def can_import_onnxruntime() -> bool:
    """Probe in a subprocess: some releases abort on import, on some SBCs or with a core offline."""
    has_all_cores = not (_OFFLINE_CORES.exists() and _OFFLINE_CORES.read_text().strip())
    if "onnxruntime" in sys.modules or (platform.machine() == "x86_64" and has_all_cores):
        return True
    probe = subprocess.run([sys.executable, "-c", "import onnxruntime"], capture_output=True)
    return probe.returncode == 0


def _import_onnxruntime() -> Any:
    if not can_import_onnxruntime():
        raise FollowcamError(
            "onnxruntime crashes on this machine, as it does on a Jetson with cores offline. "
            "Install followcam's `tflite` extra, and leave detector.runtime unset."
        )
    import onnxruntime

    return onnxruntime


def get_default_runtime() -> str:
    return "onnx" if can_import_onnxruntime() else list_installed_runtimes()[-1]


def list_gpu_providers() -> list[str]:
    return [
        name for name in _GPU_PROVIDERS if name in _import_onnxruntime().get_available_providers()
    ]


@cache
def _register_shared_allocator() -> None:
    """The detector and the embedder never run concurrently, so they share one memory arena."""
    ort = _import_onnxruntime()
    memory_info = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    ort.create_and_register_allocator(memory_info, ort.OrtArenaCfg({}))


def load_onnx(model: Path | bytes, threads: int, gpu_cache: Path | None = None) -> Runtime:
    """Load a model. With `gpu_cache`, the directory for TensorRT's engines, use any GPU."""
    onnxruntime = _import_onnxruntime()
    _register_shared_allocator()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_mem_pattern = False  # it would retain a memory block per input size
    options.log_severity_level = 3
    tensorrt_options = {
        "trt_engine_cache_enable": True,
        "trt_engine_cache_path": str(gpu_cache),
        "trt_fp16_enable": True,
        # One engine for every input size, or each new size would stall for a rebuild.
        "trt_profile_min_shapes": "pixels:1x32x32x3",
        "trt_profile_opt_shapes": "pixels:1x320x416x3",
        "trt_profile_max_shapes": "pixels:1x1024x1024x3",
    }
    gpu_providers = list_gpu_providers() if gpu_cache else []
    providers = [
        (name, tensorrt_options if name == _GPU_PROVIDERS[0] else {}) for name in gpu_providers
    ]
    with open_utf8_alias(model) if isinstance(model, Path) else nullcontext(model) as name:
        try:
            if gpu_cache and gpu_providers:
                gpu_cache.mkdir(parents=True, exist_ok=True)  # TensorRT creates no parents
            session = onnxruntime.InferenceSession(name, options, [*providers, _CPU])
        except Exception as error:  # each provider has its own exception types
            if not gpu_providers:
                raise
            log.warning("The GPU cannot run the detector, falling back to the CPU: %s", error)
            session = onnxruntime.InferenceSession(name, options, [_CPU])

    input_id = session.get_inputs()[0].name

    def run(image: Image) -> list[Floats]:
        return [output[0] for output in session.run(None, {input_id: image[None]})]

    return Runtime(run, session.get_providers()[0])


def load_tflite(model: Path, threads: int) -> Runtime:
    """Load a model whose input is resized to each image."""
    if "tflite" not in list_installed_runtimes():
        raise FollowcamError("LiteRT is not installed. Install followcam's `tflite` extra.")
    from ai_edge_litert.interpreter import Interpreter

    with open_utf8_alias(model) as name:
        interpreter: Any = Interpreter(name, num_threads=threads)
    input_id = interpreter.get_input_details()[0]["index"]
    outputs = [detail["index"] for detail in interpreter.get_output_details()]

    def run(image: Image) -> list[Floats]:
        # Both calls are cheap when the input size is unchanged.
        interpreter.resize_tensor_input(input_id, [1, *image.shape])
        interpreter.allocate_tensors()
        interpreter.set_tensor(input_id, image[None])
        interpreter.invoke()
        return [interpreter.get_tensor(index)[0] for index in outputs]

    return Runtime(run, "XNNPACK")
