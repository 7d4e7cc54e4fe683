"""Files -> rows -> conversations, and the examples that are made of them."""
