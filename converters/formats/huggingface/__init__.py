"""Hugging Face's datasets and builders."""
