"""The datasets of mosaicml-streaming."""
