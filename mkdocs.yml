site_name: distrl
site_description: A declarative language and compiler for distributed post-training of language models
site_dir: build/site
exclude_docs: /site/
hooks: [docs/site/hooks.py]

theme:
  name: material
  font: false  # the site loads nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

extra_css: [wide.css]

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight:
      default_lang: dsl
      extend_pygments_lang: [{name: dsl, lang: python}]  # their comments, texts and numbers are alike
  - toc: {permalink: true}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - Start here:
      - 1. Install: install.md
      - 2. A first run: tutorial.md
      - 3. Your own data and reward: own-data.md
      - 4. One GPU: one-gpu.md
      - 5. A cluster: cluster.md
      - 6. An agent: first-agent.md
  - Get your bearings:
      - trl.md
      - verl.md
      - hardware.md
      - glossary.md
  - Write a spec:
      - data.md
      - rewards.md
      - inspect.md
      - algorithms.md
      - evaluation.md
      - research.md
      - agents.md
      - models.md
      - editors.md
  - Run it:
      - running.md
      - stages.md
      - report.md
      - tracking.md
      - weights.md
      - secrets.md
  - Scale it:
      - parallelism.md
      - Memory, time and sweeps: planning.md
      - rehearsal.md
      - vllm.md
      - streaming.md
      - ray.md
      - launches.md
      - faults.md
      - edge.md
  - Reference:
      - commands.md
      - language.md
      - diagnostics.md
      - Example specs: specs/index.md
      - plans.md
      - workers.md
      - CHANGELOG.md
  - Internals:
      - CONTRIBUTING.md
      - architecture.md
      - generation.md
      - transformers.md
      - gpu.md
      - benchmarks.md
