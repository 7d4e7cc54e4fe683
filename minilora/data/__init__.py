"""Files -> rows -> conversations -> examples (ids and mask) -> batches."""
