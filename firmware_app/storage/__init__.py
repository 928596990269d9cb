"""The files in `state_dir`: operator state, estimator state, visits and recordings."""
