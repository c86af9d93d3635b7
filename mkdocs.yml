site_name: bnnz
site_description: Bayesian neural networks in JAX
strict: true
use_directory_urls: false  # so that the built pages open from a disk
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from the web
  navigation_depth: 3
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight: { noclasses: true, pygments_style: friendly }
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_labels: false
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            # An entry such as "x, y: As for fit" covers several arguments.
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            filters: ["!^_"]

nav:
  - Start: index.md
  - choosing.md
  - Predict: [tables.md, input.md, models.md, own_models.md, priors.md, results.md, downstream.md]
  - Compare: [many.md, verdicts.md]
  - Temper: [temperature.md]
  - Running: [backends.md, clusters.md, format.md, ecosystem.md, datasets.md]
  - Measurements: [benchmarks.md, boston.md, cold.md]
  - Reference: [api.md]
