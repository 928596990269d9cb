"""Makes `doctor` and `stop` independent of the scheduling of the simulated gimbal's thread."""

import select
import time
from types import SimpleNamespace

from testing.daemon_harness import wait_until


def synchronize_sleeps(monkeypatch, live):
    """Extends each of their sleeps until the LiveRig `live` has handled all written data."""

    def is_drained():
        with live._resetting:  # held while the rig handles a packet
            return not select.select([live.endpoint], [], [], 0)[0] and not live.rig._in_flight

    def sleep_until_drained(duration_s):
        time.sleep(duration_s)
        wait_until(is_drained)

    clock = SimpleNamespace(monotonic=time.monotonic, sleep=sleep_until_drained)
    for module in ("gimbal.port", "diagnostics.gimbal_checks"):
        monkeypatch.setattr(f"firmware_app.{module}.time", clock)


def wrap_harness_factory(monkeypatch, factory):
    def create_harness(*arguments, **options):
        harness = factory(*arguments, **options)
        synchronize_sleeps(monkeypatch, harness.live)
        return harness

    return create_harness
