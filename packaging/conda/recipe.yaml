# One package for every CUDA version: the kernels are compiled on first use, by pytorch's Triton.
# `make conda` builds it.
schema_version: 1

context:
  python_min: "3.10"

package:
  name: apexjit
  version: 0.1.0

source:
  path: ../..

build:
  number: 0
  noarch: python
  script: python -m pip install . --no-deps --no-build-isolation
  python:
    entry_points:
      - apexjit = apexjit.cli:main

requirements:
  host:
    - python ${{ python_min }}.*
    - hatchling >=1.27
    - pip
  # conda-forge lacks ahocorasick-rs and pydemumble. Only explaining a failure needs them, and
  # the command then says how to install them.
  run:
    - python >=${{ python_min }}
    - pytorch >=2.4
    - click >=8
    - packaging
    - pip
    - pyelftools
    - rich
    - tomli
    - webencodings
  run_constraints:
    - nvidia-apex <0a0 # it owns the same `apex` folder

tests:
  - script:
      - python -c "import apex, amp_C, fused_layer_norm_cuda"
      - apexjit demo --steps 20
      - apexjit doctor

about:
  summary: A drop-in NVIDIA Apex with nothing to build, and a doctor for torch CUDA extensions
  license: MIT
  license_file: LICENSE
