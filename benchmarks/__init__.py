"""Benchmarks of shardfmt beside other libraries. Run them from the root of the checkout."""
