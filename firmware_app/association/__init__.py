"""Data association: a track for each object, the target posterior, and detector scheduling."""
