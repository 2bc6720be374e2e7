"""Writing a dataset in other formats."""
