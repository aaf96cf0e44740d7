# `make docs` builds the site from the pages in docs/.
site_name: Oarlock
docs_dir: ..
site_dir: ../../build/site
exclude_docs: site/
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
hooks: [outside_pages.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  # Lets the site, with its search, be read from a folder.
  - offline
  - mkdocstrings:
      handlers:
        python:
          paths: [../../python]
          options:
            docstring_style: null
            extensions: [docstrings.py]
            filters: ["!^_"]
            heading_level: 3
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false

not_in_nav: source/
nav:
  - Oarlock: index.md
  - Tasks:
      - models.md
      - embeddings.md
      - saving.md
      - training.md
      - selected.md
      - grids.md
      - graphs.md
      - distributed.md
      - cpp.md
  - Coming from: [flex.md, natten.md, jax.md, paddle.md, scipy.md]
  - Operators: [attention.md, linear.md, inverse.md, solve.md, sparse.md, extensions.md]
  - Running: [frameworks.md, gpu.md, devices.md, runtime.md, platforms.md]
  - Reference: [supported-models.md, performance.md, reference.md, api.md, changelog.md]
  - Development: [architecture.md, contributing.md]
