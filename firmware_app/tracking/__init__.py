"""The correlation-filter tracker. Takes images and timestamps, returns boxes; no I/O."""
