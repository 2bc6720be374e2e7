"""The columns in which a record says what to train on. `shardfmt.batch.labels` obeys them."""

from shardfmt.format.types import LOSS_MASK

IGNORE = -100
"""The label that torch's losses leave out."""

USUAL_TOKENS = ("input_ids", "tokens", "token_ids")
"""The names under which a dataset's tokens are looked for, in this order."""

LABELS = "labels"
TARGETS = (LABELS, "label")
NAMED_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
MASKS = (LOSS_MASK, *NAMED_MASKS)
PADDING = "attention_mask"
POSITIONS = "position_ids"
SEQUENCE_NUMBERS = "seq_idx"
SEQUENCE_LENGTHS = "seq_lengths"
SEQUENCE_OFFSETS = "cu_seqlens"
STATING = (LABELS, *MASKS, SEQUENCE_NUMBERS, SEQUENCE_LENGTHS, SEQUENCE_OFFSETS)
"""The columns that are there only to decide labels or bounds."""
