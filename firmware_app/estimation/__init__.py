"""Gimbal state estimation: orientation, zoom and axis dynamics. No I/O."""
