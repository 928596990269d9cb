"""A simulated camera and gimbal, for `followcam demo`, the tests and the benchmarks."""
