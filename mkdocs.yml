# Zensical reads this file. `make docs` first gathers the pages, with docs/assemble_site.py.
site_name: uniform-prior
site_description: A PyTorch plug-in for models that must transfer to unseen classes and domains
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false # so that the built pages also open as files
extra_css: [site.css]

theme:
  font: false
  icon:
    logo: material/dots-grid
  features: [content.code.copy, navigation.footer, navigation.tabs, navigation.top, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: teal
      accent: teal
      toggle: { icon: material/weather-night, name: Dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal
      accent: teal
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
          paths: [.]
          options:
            extensions: [docs/derived_classes.py]
            heading_level: 2
            show_root_toc_entry: false
            show_bases: false
            show_source: false
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            signature_crossrefs: true
            members_order: [__all__, source]
            filters: ["!^_", "^__(len|getitem)__$"]
            inherited_members: [classes, predict]
            line_length: 80
            docstring_section_style: list

nav:
  - Getting started:
      - Overview: README.md
      - docs/tutorials/regularize.md
      - docs/tutorials/search_index.md
      - docs/tutorials/new_domain.md
      - docs/tutorials/few_shot.md
  - User guide:
      - docs/regularizer.md
      - docs/does-it-help.md
      - docs/few-shot.md
      - docs/new-classes.md
      - docs/adapt-head.md
      - docs/train-encoder.md
      - docs/image-files.md
      - docs/divergent-search.md
      - docs/extending.md
      - docs/devices-and-versions.md
  - Integrations:
      - docs/integrations.md
      - docs/integrations/generic.md
      - docs/integrations/timm.md
      - docs/integrations/metric_learning.md
      - docs/integrations/lightning.md
      - docs/integrations/transformers.md
      - docs/integrations/sentence_transformers.md
      - docs/integrations/sklearn.md
      - docs/integrations/torchmeta.md
      - docs/integrations/episodic_loaders.md
      - docs/integrations/adda.md
      - docs/integrations/distributed.md
  - Benchmarks:
      - docs/results.md
      - Full results:
          - The default regularizer: docs/results/collapse.md
          - Other regularizers: docs/results/regularizers.md
          - Tuning the regularizers: docs/results/regularizers_tuning.md
          - Long runs: docs/results/long_training.md
          - New classes: docs/results/transfer.md
          - A few labels: docs/results/few_labels.md
          - A new domain: docs/results/domain_shift.md
          - From a folder to a classifier: docs/results/routes.md
          - Augmented views: docs/results/augmented_fewshot.md
          - Divergent search: docs/results/divergent_fewshot.md
          - Divergent search in long runs: docs/results/divergent_long.md
          - Metric learning on CUB-200: docs/results/dml_cub.md
          - Metric learning on Cars196: docs/results/dml_cars.md
          - Meta-learning: docs/results/meta_fewshot.md
          - Meta-learning across domains: docs/results/meta_urt.md
          - Digits of another domain: docs/results/zsda_digits.md
          - Distorted CIFAR-10: docs/results/ood_cifar.md
          - Speed: docs/results/speed.md
      - docs/benchmark-methods.md
      - docs/benchmarks.md
      - docs/data.md
  - API reference:
      - docs/api.md
      - uniform_prior: docs/reference/uniform_prior.md
      - uniform_prior.comparison: docs/reference/comparison.md
      - uniform_prior.evaluation: docs/reference/evaluation.md
      - uniform_prior.tasks: docs/reference/tasks.md
      - uniform_prior.adapters: docs/reference/adapters.md
      - docs/reference/types.md
  - Changelog: CHANGELOG.md
  - About:
      - docs/references.md
      - CONTRIBUTING.md
      - docs/architecture.md
