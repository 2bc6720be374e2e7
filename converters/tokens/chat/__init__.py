"""Chats as tokens, with a mask that marks the turns to train on.

To compare ids, masks and warnings with `apply_chat_template` for every template that TRL ships, run
`SHARDFMT_ALL_TEMPLATES=1 pytest tests/converters/test_real_templates.py`.
"""
