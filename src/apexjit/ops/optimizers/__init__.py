"""The optimizers' formulas over lists of tensors. `updates` describes what they share."""
