"""Accuracy and CPU time of presets and peers in one run, on one thread."""

from functools import partial
from pathlib import Path

import click

from benchmarks.peers import PEERS
from firmware_app.evaluation.comparison import compare_trackers, report_results
from firmware_app.evaluation.plans import ONE_PASS, ROBUST
from firmware_app.evaluation.sequences import find_sequences
from firmware_app.tracking.tracker import Tracker
from testing.dataset_paths import SHARED_DIRECTORY


@click.command(help=f"{__doc__} NAMES are presets, or {', '.join(PEERS)}.")
@click.argument("names", nargs=-1)
@click.option("--data", default="otb", help="otb or other.")
@click.option("--published", multiple=True, help="Also score these published boxes.")
@click.option("--robust", is_flag=True)
@click.option("--per-sequence", is_flag=True)
@click.option("--plot", type=Path, default="accuracy.png")
def main(names, data, published, robust, per_sequence, plot) -> None:
    factories = {
        name: PEERS.get(name) or partial(Tracker, name)
        for name in names or ("default", "NanoTrack")
    }
    sequences = find_sequences([SHARED_DIRECTORY / "data" / data])
    published_directories = [SHARED_DIRECTORY / "data/published" / name for name in published]
    print(
        report_results(
            compare_trackers(
                factories, published_directories, sequences, ROBUST if robust else ONE_PASS
            ),
            sequences,
            per_sequence,
            plot,
        )
    )


if __name__ == "__main__":
    main()
