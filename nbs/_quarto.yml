project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    toc: true

website:
  title: fastai_memsafe
  search: true
  sidebar:
    style: docked
    collapse-level: 1
    contents:
      - text: Overview
        href: index.md
      - docs/tutorial.md
      - docs/troubleshooting.md
      - docs/data.md
      - docs/frames.md
      - docs/files.md
      - docs/tabular.md
      - docs/splits.md
      - docs/images.md
      - docs/predictions.md
      - docs/text.md
      - docs/sampling.md
      - docs/pytorch.md
      - docs/workers.md
      - docs/resume.md
      - docs/memory.md
      - docs/distributed.md
      - docs/kaggle.md
      - docs/fastai1.md
      - docs/reference.md
      - docs/formats.md
      - docs/figures.md
      - docs/contributing.md
      - section: "Source: the core"
        contents: core/*.ipynb
      - section: "Source: fastai 2"
        contents: "/*.ipynb"
      - section: "Source: fastai 1"
        contents: v1/*.ipynb
