"""The daemon: its threads, signals and reloads, and the loop between devices and pipeline."""
