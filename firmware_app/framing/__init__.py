"""Target selection, shot composition, presets, zones and operator commands, with no I/O."""
