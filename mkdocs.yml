site_name: haiku-models
strict: true
use_directory_urls: false # so that the site can be read from the disk
exclude_docs: /_site/
hooks:
  - docs/_site/pages.py
  - docs/_site/api.py
  - docs/_site/recipes.py
watch: [README.md, CHANGELOG.md, haiku_models, configs, experiments]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # They would be fetched from elsewhere.
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            members_order: source
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]

nav:
  - Overview: index.md
  - Tutorials:
      - From a DataFrame to intervals: notebooks/intervals.md
      - From your environment to a policy: notebooks/environment.md
      - tutorial.md
  - How-to guides:
      - tables.md
      - regression.md
      - forecasts.md
      - splits.md
      - estimators.md
      - rl.md
      - simulators.md
      - offline.md
      - agents.md
      - bandits.md
      - using.md
      - deploying.md
      - studies.md
      - tracking.md
      - battery.md
      - diagnosis.md
      - accelerators.md
      - scale.md
      - experiments.md
      - inputs.md
      - jaxline.md
      - Other kinds of data:
          - images.md
          - byol.md
          - stochastic.md
          - video.md
          - points.md
          - graphs.md
          - text.md
  - Reference:
      - configuration.md
      - Recipes and their keys: recipes/index.md
      - Details of each guide:
          - reference-tables.md
          - reference-methods.md
          - reference-forecasts.md
          - reference-predicting.md
          - reference-rl.md
          - reference-environments.md
          - reference-agents.md
          - reference-battery.md
          - reference-accelerators.md
          - reference-scale.md
          - reference-images.md
          - reference-graphs.md
          - reference-text.md
      - models.md
      - api.md
      - runs.md
      - CHANGELOG.md
      - benchmarks.md
  - Design:
      - architecture.md
      - contributing.md
