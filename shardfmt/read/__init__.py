"""Opening datasets and reading their samples, with NumPy and Arrow and without torch."""
