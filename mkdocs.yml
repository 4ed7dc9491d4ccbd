site_name: zoo_spark_serving
site_dir: build/site
strict: true
use_directory_urls: false
exclude_docs: make_reference.py

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - install.md
  - tutorial.md
  - Guides:
      - guides/tables.md
      - guides/embeddings.md
      - guides/llm.md
      - guides/images.md
      - guides/forecasting.md
      - guides/models.md
      - guides/nightly.md
      - guides/new-model.md
      - guides/kafka.md
      - guides/operations.md
      - guides/command-line.md
      - guides/cluster.md
      - guides/speed.md
      - guides/errors.md
      - guides/migration.md
  - Reference:
      - reference/scorer.md
      - reference/models.md
      - reference/processing.md
      - reference/formats.md
      - reference/reports.md
      - reference/streaming.md
      - reference/commands.md
      - reference/exceptions.md
  - About:
      - performance.md
      - development.md
