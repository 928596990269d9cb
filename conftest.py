"""Fixtures shared by the tests and the benchmarks' checks."""

import fcntl
import os
import shutil
from pathlib import Path

import pytest

from testing.dataset_paths import SHARED_DIRECTORY
from testing.scheduling import BackgroundScheduling, is_background_worker

_BACKGROUND_TIMEOUT_S = 1500  # the background worker may be starved until the others finish

for _name in ("OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"):
    os.environ[_name] = "1"  # before numpy and OpenCV load
os.environ["OPENCV_LOG_LEVEL"] = "ERROR"


def pytest_configure(config):
    config.addinivalue_line("markers", "exclusive: runs while the other foreground workers wait")


def pytest_xdist_make_scheduler(config, log):
    return BackgroundScheduling(config, log) if config.getvalue("dist") == "loadgroup" else None


def _is_background_process(config):
    """Only `loadgroup` keeps real-time tests off that worker, so other modes have none."""
    return (
        hasattr(config, "workerinput")
        and config.getvalue("loadgroup")
        and is_background_worker(config.workerinput)
    )


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    """Lower the background worker's priority, after collection so that no worker waits for it."""
    if _is_background_process(session.config):
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Hold a readers-writer lock across foreground workers, in which `exclusive` tests are writers.

    As the outermost hook, it waits for the lock before pytest-timeout starts the test's timer.
    """
    if not hasattr(item.config, "workerinput"):
        return (yield)
    if _is_background_process(item.config):
        item.add_marker(pytest.mark.timeout(_BACKGROUND_TIMEOUT_S), append=False)
        return (yield)
    directory = Path(item.config.option.basetemp).parent  # common to all workers
    mode = fcntl.LOCK_EX if item.get_closest_marker("exclusive") else fcntl.LOCK_SH
    with (directory / "tests.lock").open("w") as lock:
        # A waiting writer holds the turnstile, so that new readers cannot starve it.
        with (directory / "turnstile.lock").open("w") as turnstile:
            fcntl.flock(turnstile, fcntl.LOCK_EX)
            fcntl.flock(lock, mode)
        return (yield)


@pytest.fixture(scope="session")
def lacking():
    """A function that skips a test for a missing prerequisite, or fails it in CI."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.fixture(scope="session")
def shared(lacking):
    if not (SHARED_DIRECTORY / "data/otb").is_dir():
        lacking(f"needs the research data in {SHARED_DIRECTORY}, or in $FOLLOWCAM_SHARED")
    return SHARED_DIRECTORY


@pytest.fixture(scope="session")
def program(lacking):
    return lambda name: (
        shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or lacking(f"needs {name}")
    )


@pytest.fixture(scope="session", autouse=True)
def _share_cache_directory(tmp_path_factory, worker_id):
    """Set $FOLLOWCAM_TEST_CACHE to a directory that is common to this run's workers."""
    directory = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "FOLLOWCAM_TEST_CACHE", str(directory if worker_id == "master" else directory.parent)
        )
        yield


@pytest.fixture(autouse=True)
def _isolate_directories(tmp_path, monkeypatch):
    """No test reads the user's models or state, or writes into the checkout."""
    monkeypatch.setenv("FOLLOWCAM_MODELS", str(tmp_path / "models"))
    monkeypatch.setenv("FOLLOWCAM_MIRROR", "http://127.0.0.1:1")
    monkeypatch.setenv("STATE_DIRECTORY", str(tmp_path / "state"))
    monkeypatch.delenv("FOLLOWCAM_CONFIG", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def _built(shared, tmp_path_factory):
    from firmware_app.detection.build.builder import build_model, fetch_published_files
    from firmware_app.detection.build.reid_builder import build_embedder

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOLLOWCAM_MODELS", str(directory := tmp_path_factory.mktemp("models")))
        build_model("yolov4-tiny", fetch_published_files("yolov4-tiny", shared / "models"), None)
        build_embedder(shared / "models")
    return directory


@pytest.fixture
def model(_built, _isolate_directories, monkeypatch):
    monkeypatch.setenv("FOLLOWCAM_MODELS", str(_built))
    return _built
