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

hooks: [docs/hooks.py]
exclude_docs: hooks.py

markdown_extensions:
  - pymdownx.arithmatex: { generic: true }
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
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              # An entry such as "x, y: As for fit" covers several arguments.
              warn_unknown_params: false
              warn_missing_types: false
            filters: ["!^_"]

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/1_getting_started.md
      - tutorials/2_choosing_by_evidence.md
      - tutorials/3_nested_against_sghmc.md
      - tutorials/4_temperature_sweep.md
      - tutorials/5_your_own_model.md
      - tutorials/6_a_messy_table.md
      - tutorials/7_an_emulator.md
  - How-to guides:
      - how-to/tables.md
      - how-to/network.md
      - how-to/compare.md
      - how-to/temperature.md
      - how-to/own_model.md
      - how-to/interpret.md
      - how-to/serve.md
      - how-to/cluster.md
      - how-to/failed_check.md
      - how-to/other_libraries.md
  - Explanations:
      - explanations/evidence.md
      - explanations/modes.md
      - explanations/comparison.md
      - explanations/chains.md
      - explanations/temperature.md
      - explanations/predictions.md
      - explanations/automatic.md
      - boston.md
      - cold.md
  - Reference:
      - reference/api.md
      - reference/input.md
      - reference/networks.md
      - reference/priors.md
      - reference/numpyro.md
      - reference/backends.md
      - reference/results.md
      - reference/checks.md
      - reference/running.md
      - reference/format.md
      - reference/datasets.md
      - reference/benchmarks.md
      - reference/sources.md
