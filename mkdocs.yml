site_name: LungFusion
site_dir: build/manual
use_directory_urls: false # so that the built manual opens from a disk
strict: true
validation:
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false # it would be fetched from a server
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [LungFusion]
          options:
            docstring_style: numpy
            docstring_options: { warn_missing_types: false, warnings: false }
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_if_no_docstring: true
            merge_init_into_class: true
nav:
  - Overview: index.md
  - Installing: install.md
  - Working in Slicer: slicer.md
  - Tutorials:
      - tutorials/surgery.md
      - tutorials/planning.md
      - tutorials/gating.md
      - tutorials/course.md
      - tutorials/reirradiation.md
      - tutorials/commissioning.md
      - tutorials/cohort.md
  - Lobar function: [lobes.md, emphysema.md, fusion.md, embolism.md]
  - Radiotherapy:
      [registration.md, correcting.md, series.md, gating.md, ventilation.md, course.md, dose.md, structures.md, accuracy.md, commissioning.md]
  - Other tasks: [other-images.md, shapes.md, models.md, batch.md]
  - Inputs and outputs: [files.md, dicom.md, results.md]
  - Python: [python.md, reference.md]
  - Methods: [methods.md, methods/registration.md, methods/shapes.md, methods/fusion.md, benchmark.md]
  - Architecture: architecture.md
