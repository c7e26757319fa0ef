site_name: kacflow
strict: true
use_directory_urls: false

theme:
  name: readthedocs
  highlightjs: false # so that no request leaves the reader's machine

markdown_extensions: [pymdownx.superfences, tables]

validation:
  anchors: warn
  omitted_files: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            inherited_members: true
            filters: ["!^_", "^__call__$"]
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - index.md
  - tutorial.md
  - Studies:
      - guides/sensitivity.md
      - guides/optimize.md
      - guides/sensors.md
      - guides/uncertainty.md
  - Handing on:
      - guides/report.md
      - guides/export.md
      - guides/fmu.md
  - Guides:
      - guides/python.md
      - guides/parts.md
      - guides/shapes.md
      - guides/systems.md
      - guides/histories.md
      - guides/waves.md
      - guides/sources.md
      - guides/own-solutions.md
      - guides/one-solution.md
      - guides/inverse-problems.md
      - guides/many-dimensions.md
      - guides/resume.md
      - guides/devices.md
  - Reference:
      - reference/problem-file.md
      - reference/domains.md
      - reference/commands.md
      - reference/files.md
      - reference/methods.md
      - reference/run-folder.md
      - reference/api.md
      - reference/constructive.md
      - reference/papers.md
      - reference/glossary.md
  - Explanation:
      - explanation/error.md
      - explanation/limits.md
      - explanation/operators.md
      - explanation/reduced-basis.md
      - explanation/polynomial-chaos.md
      - explanation/pinn.md
      - explanation/paths.md
      - explanation/solvers.md
      - explanation/architecture.md
  - published-values.md
  - benchmarks.md
