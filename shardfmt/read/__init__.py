"""Random access, and assembling batches: NumPy and Arrow, without torch."""
