"""Runs trackers offline on video, and scores them against ground truth."""
