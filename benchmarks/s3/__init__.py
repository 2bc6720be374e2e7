"""The benchmark of streaming from S3. `__main__` gives the method."""
