"""Refuses an unsupported Python with instructions. The package's metadata is in setup.cfg."""

import sys

if not (3, 10) <= sys.version_info[:2] <= (3, 14):
    sys.exit(
        f"followcam needs Python 3.10 to 3.14, and this is {sys.version.split()[0]}. "
        "onnxruntime, which runs its detector, has no build for 3.15.\n"
        "In a clone of followcam, run ./install instead. It finds a supported Python, or says how "
        "to get one."
    )

if __name__ == "__main__":  # `install` imports this file to test an interpreter
    from setuptools import setup

    setup()
