"""Files -> rows -> conversations -> text -> examples."""
