"""What a model needs of a batch: bounds for attention, labels and losses."""
