"""The base class of settings sections, and the YAML reader."""
