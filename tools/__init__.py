"""Instruments for the tests and the benchmarks. They are not in the wheel."""
