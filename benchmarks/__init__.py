"""Measurements of accuracy, speed and memory. Run each as `python -m benchmarks.NAME`."""

import os

for _name in ("OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"):
    os.environ[_name] = "1"  # before numpy and OpenCV load
os.environ["OPENCV_LOG_LEVEL"] = "ERROR"
