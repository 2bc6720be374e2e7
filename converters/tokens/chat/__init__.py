"""Chats as tokens, with a mask that marks the turns to train on."""
