project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    toc: true
    css: site.css
    code-overflow: wrap
    from: markdown+gfm_auto_identifiers
    grid:
      sidebar-width: 280px
      body-width: 880px

filters:
  - site.lua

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
      - docs/recipes.md
      - docs/troubleshooting.md
      - section: Data
        contents:
          - docs/frames.md
          - docs/files.md
          - docs/data.md
          - docs/splits.md
          - docs/sampling.md
          - docs/hard-mining.md
          - docs/workers.md
      - section: Applications
        contents:
          - docs/images.md
          - docs/text.md
          - docs/tabular.md
          - docs/predictions.md
          - docs/pytorch.md
          - docs/dataloader.md
          - docs/fastai1.md
      - section: Long runs
        contents:
          - docs/resume.md
          - docs/storage.md
          - docs/runs.md
          - docs/memory.md
          - docs/distributed.md
          - docs/kaggle.md
      - section: Lessons
        contents:
          - {text: SharedFrame, href: core/frame.ipynb}
          - {text: SharedFrame.from_files, href: core/reading/convert.ipynb}
          - {text: SharedFrame.from_archives, href: core/reading/archives.ipynb}
          - {text: SharedList, href: core/storage/shared_list.ipynb}
          - {text: safe_dataloaders, href: data/datablock.ipynb}
          - {text: The splitters, href: core/order/splitters.ipynb}
          - {text: SafeDL, href: data/loader.ipynb}
          - {text: SafeDataLoader, href: core/loader/torch_loader.ipynb}
          - {text: WorkerError, href: core/workers/faults.ipynb}
          - {text: RandomSamplerWithEpochSize, href: core/order/sampler.ipynb}
          - {text: HardMiningCallback, href: callbacks/hard_mining.ipynb}
          - {text: SafeImageDataLoaders, href: applications/images/loaders.ipynb}
          - {text: SafeTextDataLoaders, href: applications/text/loaders.ipynb}
          - {text: SafeTabularDataLoaders, href: applications/tabular/loaders.ipynb}
          - {text: SafeCollabDataLoaders, href: applications/tabular/collab.ipynb}
          - {text: iter_preds, href: applications/predictions/streaming.ipynb}
          - {text: write_preds, href: applications/predictions/writing.ipynb}
          - {text: SafeInterpretation, href: applications/predictions/interpretation.ipynb}
          - {text: PeriodicSaveCallback, href: callbacks/periodic_save.ipynb}
          - {text: Checkpointer, href: core/plain_loop/checkpointer.ipynb}
          - {text: RAMTrackerCallback, href: callbacks/ram_tracker.ipynb}
          - {text: RAMMonitor, href: core/memory/monitor.ipynb}
          - {text: diagnose, href: core/memory/diagnose.ipynb}
          - {text: postmortem, href: core/memory/postmortem.ipynb}
          - {text: list_runs, href: core/runs/listing.ipynb}
      - docs/reference.md
      - docs/reference-fastai1.md
      - section: The project
        contents:
          - docs/how-it-works.md
          - docs/figures.md
          - docs/versions.md
          - docs/formats.md
          - docs/contributing.md
          - extending.ipynb
      - section: Source
        contents:
          - {section: Top level, contents: [package.ipynb, compat.ipynb, main.ipynb, demo.ipynb]}
          - {section: core, contents: core/*.ipynb}
          - {section: core.system, contents: core/system/*.ipynb}
          - {section: core.storage, contents: core/storage/*.ipynb}
          - {section: core.operations, contents: core/operations/*.ipynb}
          - {section: core.reading, contents: core/reading/*.ipynb}
          - {section: core.reading.delimited, contents: core/reading/delimited/*.ipynb}
          - {section: core.reading.cells, contents: core/reading/cells/*.ipynb}
          - {section: core.order, contents: core/order/*.ipynb}
          - {section: core.loader, contents: core/loader/*.ipynb}
          - {section: core.workers, contents: core/workers/*.ipynb}
          - {section: core.state, contents: core/state/*.ipynb}
          - {section: core.checkpoint, contents: core/checkpoint/*.ipynb}
          - {section: core.plain_loop, contents: core/plain_loop/*.ipynb}
          - {section: core.runs, contents: core/runs/*.ipynb}
          - {section: core.memory, contents: core/memory/*.ipynb}
          - {section: core.migrations, contents: core/migrations/*.ipynb}
          - {section: data, contents: data/*.ipynb}
          - {section: data.batches, contents: data/batches/*.ipynb}
          - {section: applications.images, contents: applications/images/*.ipynb}
          - {section: applications.text, contents: applications/text/*.ipynb}
          - {section: applications.predictions, contents: applications/predictions/*.ipynb}
          - {section: applications.tabular, contents: applications/tabular/*.ipynb}
          - {section: callbacks, contents: callbacks/*.ipynb}
          - {section: v1, contents: v1/*.ipynb}
