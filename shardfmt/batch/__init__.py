"""From a plan's rows to batches, in NumPy and Arrow. Nothing here imports torch."""
