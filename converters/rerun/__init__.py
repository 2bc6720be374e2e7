"""Telling whether a conversion has been made before, from the same input, options and code."""
