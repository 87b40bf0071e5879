"""Choose, fetch and assemble a CUDA toolkit, and build a torch extension with it.

Progress is logged to this package's logger. Nothing here imports torch.
"""
