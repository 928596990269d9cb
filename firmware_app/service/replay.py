"""Runs a run log through the pipeline again."""

import logging
from collections.abc import Iterator
from pathlib import Path

from firmware_app.pipeline import Decision, Pipeline
from firmware_app.service.run_log import DamagedLogError, FrameEntry, RunHeader, read_run_log

log = logging.getLogger(__name__)


class Replay:
    """Iterates over the run log at `path`, and recomputes each decision from its logged inputs."""

    def __init__(self, path: Path) -> None:
        (config, inherited), self._entries = read_run_log(path)
        # A log that began at a reload lacks the state that was learned before it.
        self.is_exact = not (inherited.has_estimator or inherited.has_subject)
        self.has_identity = inherited.has_identity  # in the entries so far; also not exact
        if inherited.has_subject and inherited.box:
            target = config.settings.target.model_copy(update={"box": tuple(inherited.box)})
            config = config._replace(settings=config.settings.model_copy(update={"target": target}))
        self._pipeline = Pipeline(config)

    def __iter__(self) -> Iterator[tuple[FrameEntry, Decision, Pipeline]]:
        """Yield each frame's log entry, its recomputed decision, and the pipeline that made it."""
        try:
            for entry in self._entries:
                if isinstance(entry, RunHeader):
                    self._apply_reload(entry)
                    continue
                commands = entry.inputs.commands
                self.has_identity |= any(each.command.do == "follow-identity" for each in commands)
                self._pipeline.target_manager.handle_detections(entry.detections)
                decision = self._pipeline.step(entry.inputs)
                self._pipeline.update_deferred(entry.inputs.now_s)
                yield entry, decision, self._pipeline
        except DamagedLogError as error:
            log.warning("%s Only those are replayed.", error)

    def _apply_reload(self, header: RunHeader) -> None:
        previous = self._pipeline
        self.has_identity |= header.inherited.has_identity
        keeps_actuator = header.inherited.has_estimator or previous.actuator.kind == "digital"
        self._pipeline = Pipeline(header.config, previous if keeps_actuator else None)
        if header.inherited.has_subject:
            self._pipeline.set_target_manager(previous.target_manager)
