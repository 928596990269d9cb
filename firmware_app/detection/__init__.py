"""Object detection and exemplar matching. `build` creates the models that this package runs."""
