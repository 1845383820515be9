site_name: napari-fedcell
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false # it would be fetched from another host
exclude_docs: "/screenshots.py"
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            show_root_full_path: false
            show_root_heading: true
            show_source: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Start: index.md
  - Tutorials:
      - tutorials/first-segmentation.md
      - tutorials/correct-and-train.md
      - tutorials/experiment.md
      - tutorials/join-a-federation.md
      - tutorials/run-a-server.md
  - How-to:
      - how-to/install.md
      - how-to/segment.md
      - how-to/annotate.md
      - how-to/training.md
      - how-to/models.md
      - how-to/batches.md
      - how-to/design.md
      - how-to/review.md
      - how-to/nuclei.md
      - how-to/tracking.md
      - how-to/volumes.md
      - how-to/federation.md
      - how-to/server.md
      - how-to/studies.md
      - how-to/lesions.md
      - how-to/grading.md
  - Reference:
      - reference/commands.md
      - reference/api.md
      - reference/files.md
      - reference/outputs.md
      - reference/measurements.md
      - reference/statistics.md
      - reference/scores.md
      - reference/training.md
      - reference/plan.md
      - reference/data-flow.md
      - reference/study-files.md
      - reference/stored.md
  - Results:
      - results/generalist.md
      - results/starter.md
      - results/clicks.md
      - results/speed.md
      - results/scale.md
      - results/cell-studies.md
      - results/tracking-accuracy.md
      - results/volumes.md
      - results/lesions.md
      - results/grading.md
      - results/design-checks.md
  - Developers:
      - developers/architecture.md
      - developers/contributing.md
