"""An xdist scheduler that fills the CPU time during which real-time tests sleep.

One worker runs under SCHED_IDLE, so the kernel preempts it whenever another process is runnable.
It can therefore be starved for minutes, and receives only tests that use a simulated clock.
"""

from xdist.scheduler import LoadGroupScheduling
from xdist.workermanage import WorkerController

# A test here that depends on the wall clock needs an `xdist_group` marker.
_SIMULATED_CLOCK_PATHS = (
    "benchmarks/checks/",
    "tests/association/",
    "tests/control/",
    "tests/estimation/",
    "tests/framing/",
    "tests/service/test_latency.py",
    "tests/tracking/",
)


def is_background_worker(worker_input: dict[str, object]) -> bool:
    """Whether `worker_input` is that of the third worker. Two workers have no background one."""
    return worker_input["workerid"] == "gw2" and worker_input["workercount"] not in (1, 2)


def uses_simulated_clock(scope: str) -> bool:
    """`scope` is the name of an `xdist_group`, or the node ID of a test that has none."""
    return scope.startswith(_SIMULATED_CLOCK_PATHS)


class BackgroundScheduling(LoadGroupScheduling):
    """`loadgroup`, in which the foreground workers take simulated-clock tests last."""

    @property
    def nodes(self) -> list[WorkerController]:
        """The background worker is last, since xdist shuts surplus workers down from the end."""
        return sorted(super().nodes, key=lambda node: is_background_worker(node.workerinput))

    def _assign_work_unit(self, node: WorkerController) -> None:
        is_background = is_background_worker(node.workerinput)
        scopes = (scope for scope in self.workqueue if uses_simulated_clock(scope) == is_background)
        if scope := next(scopes, None):
            self.workqueue.move_to_end(scope, last=False)
        elif is_background:
            node.shutdown()
            return
        super()._assign_work_unit(node)
