"""What FP8 costs a model, and the scales that suit it, measured on text."""
