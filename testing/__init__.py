"""Fixtures and harnesses for the tests and benchmarks. This package is not in the wheel."""
