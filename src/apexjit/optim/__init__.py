"""What the optimizer classes share: gathering tensors, state, master weights, clipping, loading."""
