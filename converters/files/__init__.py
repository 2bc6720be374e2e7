"""From a user's argument to sources: listing files, and recognising their formats."""
