site_name: uniform-prior
site_description: A PyTorch plug-in for models that must transfer to unseen classes and domains
site_dir: build/site
use_directory_urls: false # so that the built pages also open as files
exclude_docs: "*.py"
hooks: [docs/site_hooks.py]
watch: [README.md, CONTRIBUTING.md, integrations, uniform_prior]
extra_css: [site.css]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /repository/

theme:
  name: material
  font: false
  icon:
    logo: material/dots-grid
  features: [content.code.copy, navigation.footer, navigation.tabs, navigation.top, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: teal
      toggle: { icon: material/weather-night, name: Dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal
      toggle: { icon: material/weather-sunny, name: Light mode }

markdown_extensions:
  - tables
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets: { check_paths: true, dedent_subsections: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/derived_classes.py]
            heading_level: 2
            show_root_toc_entry: false
            show_bases: false
            show_source: false
            merge_init_into_class: true
            separate_signature: true
            members_order: [__all__, source]
            line_length: 80
            docstring_section_style: list

nav:
  - Start:
      - Overview: index.md
      - tutorials/regularize.md
      - tutorials/search_index.md
      - tutorials/new_domain.md
      - tutorials/few_shot.md
  - How-to:
      - regularizer.md
      - does-it-help.md
      - few-shot.md
      - new-classes.md
      - adapt-head.md
      - train-encoder.md
      - image-files.md
      - extending.md
      - Integrations:
          - integrations.md
          - integrations/generic.md
          - integrations/timm.md
          - integrations/metric_learning.md
          - integrations/lightning.md
          - integrations/accelerate.md
          - integrations/transformers.md
          - integrations/sentence_transformers.md
          - integrations/peft.md
          - integrations/sklearn.md
          - integrations/torchmeta.md
          - integrations/episodic_loaders.md
          - integrations/adda.md
          - integrations/distributed.md
  - Methods:
      - methods.md
      - divergent-search.md
      - augmented-tasks.md
      - references.md
  - Results:
      - results.md # site_hooks.py adds the pages in results/
      - default-benchmark.md
      - regularizer-suite.md
      - transfer-benchmark.md
      - shift-benchmark.md
      - dml-benchmarks.md
      - meta-benchmarks.md
      - benchmarks.md
      - data.md
  - Reference:
      - api.md
      - uniform_prior: reference/uniform_prior.md
      - uniform_prior.evaluation: reference/evaluation.md
      - uniform_prior.tasks: reference/tasks.md
      - uniform_prior.adapters: reference/adapters.md
      - devices-and-versions.md
      - changelog.md
  - Contributing:
      - contributing.md
      - architecture.md
