"""The smallest extension that needs what real ones need: nvcc, torch's headers and cudart."""

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

setup(
    name="apexjit-sample",
    version="1.0",
    ext_modules=[CUDAExtension("apexjit_sample", ["binding.cpp", "kernel.cu"])],
    cmdclass={"build_ext": BuildExtension},
)
