"""Corpora that were tokenised elsewhere: Megatron's files, NumPy's, and bare numbers."""
