"""The kinds of input, a file or a folder for each."""
