"""Benchmarks of shardfmt beside other libraries. Run them from the root of the checkout.

`sections` says what is measured, `contenders` how each library is set up, and `harness` has the
machinery that runs them and writes the report.
"""
