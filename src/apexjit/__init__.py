"""The engine behind `import apex`, and a doctor for torch CUDA extensions.

Importing this package imports nothing else: the doctor must start where torch cannot.
"""

__version__ = "0.1.0"
