"""Frame sources: V4L2 devices, network streams, capture subprocesses and files."""
