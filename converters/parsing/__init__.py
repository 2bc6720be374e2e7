"""Parts of the readers: decompressing, cutting into lines, and the details of each format."""
