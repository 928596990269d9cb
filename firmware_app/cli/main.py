"""The entry point: error reporting, signal handling and the list of commands."""

import contextlib
import io
import logging
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any

import click

from firmware_app.cli import daemon, enroll, models, offline, operate, setup
from firmware_app.errors import FollowcamError

# Read when the libraries load. Their thread pools would spin on our small arrays, and FFmpeg
# would print stream addresses, passwords included.
ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    "OPENCV_LOG_LEVEL": "SILENT",
    "OPENCV_FFMPEG_LOGLEVEL": "-8",
    "OPENCV_IO_MAX_IMAGE_PIXELS": str(8192 * 4320),
}


class _Terminated(BaseException):
    """Unwinds the stack on a signal. Its argument is the signal number."""


def _raise_terminated(signal_number: int, _frame: object) -> None:
    if not isinstance(sys.exc_info()[1], _Terminated):  # a repeat must not interrupt the cleanup
        raise _Terminated(signal_number)


@contextlib.contextmanager
def _unwind_on_termination() -> Iterator[None]:
    """SIGTERM and SIGHUP still end the process, but only after temporary files are removed."""
    # An ignored signal, as under nohup, stays ignored.
    signal_numbers = [
        n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL
    ]
    try:
        for signal_number in signal_numbers:
            signal.signal(signal_number, _raise_terminated)
        yield
    except _Terminated as termination:
        signal.signal(termination.args[0], signal.SIG_DFL)
        signal.raise_signal(termination.args[0])
    finally:
        for signal_number in signal_numbers:
            signal.signal(signal_number, signal.SIG_DFL)


class _CommandGroup(click.Group):
    """Reports user errors and file errors as one line, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _unwind_on_termination():
                return super().invoke(ctx)
        except FollowcamError as error:
            raise click.ClickException(str(error)) from None
        except OSError as error:
            if error.filename is None:
                raise
            raise click.ClickException(
                f"{error.filename}: {error.strerror}. Check the path and its permissions."
            ) from None


@click.group(
    cls=_CommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="followcam")
def main() -> None:
    """Make a camera follow one chosen subject."""
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # file names need not be UTF-8
    logging.basicConfig(format="%(message)s")
    logging.getLogger("firmware_app").setLevel(logging.INFO)


for command in (
    *(daemon.demo, daemon.run, daemon.calibrate, daemon.stop),
    *(offline.film, offline.track, enroll.enroll, offline.evaluate, offline.replay),
    *(models.detect, models.model),
    *(operate.ctl, operate.doctor, operate.benchmark, operate.service, setup.setup),
):
    main.add_command(command)
