"""Turns a setpoint into a gimbal command or a crop. It takes values and times, with no I/O."""
