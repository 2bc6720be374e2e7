"""Writing samples as shards, and committing them as a dataset."""
