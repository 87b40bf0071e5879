# `make docs` copies the pages to docs_dir, and builds the site with Zensical.
site_name: apexjit
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false # so that it can be read without a server

theme:
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - README.md
  - Start: [docs/install.md, docs/compatibility.md, docs/clients.md]
  - Training: [docs/amp.md, docs/optimizers.md, docs/distributed.md, docs/profiling.md]
  - Layers:
      - docs/normalization.md
      - docs/batch-norm.md
      - docs/dense.md
      - docs/transformer.md
      - docs/losses.md
  - Other extensions:
      - docs/doctor.md
      - docs/building.md
      - docs/troubleshooting.md
      - docs/five-failures.md
  - Reference: [docs/api.md, docs/performance.md, docs/architecture.md, CHANGELOG.md]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - mkdocstrings:
      handlers:
        python:
          paths: [src, src/extensions]
          options:
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_members_full_path: false
            show_source: false
