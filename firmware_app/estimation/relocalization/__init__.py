"""Absolute orientation from matching frames against stored keyframes."""
