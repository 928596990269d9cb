import contextlib

import pytest


@pytest.fixture
def followcam():
    """A function that runs a followcam command in this process."""
    from click.testing import CliRunner

    from firmware_app.cli.main import main

    return lambda *args: CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


@pytest.fixture
def closing():
    """A function that registers a resource to be closed when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda resource: stack.enter_context(contextlib.closing(resource))


@pytest.fixture
def mediamtx(program, tmp_path, closing):
    from testing.streaming import MediaMtx

    return closing(MediaMtx(program("mediamtx"), tmp_path))


@pytest.fixture
def broker(program, closing):
    from tests.broker import Broker

    return closing(Broker(program("mosquitto")))


@pytest.fixture
def browser(program):
    from playwright.sync_api import sync_playwright

    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    flags.append("--allow-file-access-from-files")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=flags)


@pytest.fixture
def station(tmp_path):
    """A factory for `DaemonHarness`. Each harness is closed when the test ends."""
    from testing.daemon_harness import DaemonHarness

    harnesses = []
    yield (
        lambda *arguments, **options: (
            harnesses.append(DaemonHarness(tmp_path, *arguments, **options)) or harnesses[-1]
        )
    )
    for harness in harnesses:
        harness.close()
