"""Tokenising text and chats, and decoding them again."""
