site_name: cbm-tram
site_description: Image models with concepts and privileged information
use_directory_urls: false  # so that site/index.html also opens from the disk

theme:
  name: material
  font: false  # the site loads nothing from other hosts
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - install.md
  - Tutorial: tutorial.md
  - glossary.md
  - Guides:
      - Your own table: guides/own-table.md
      - Findings, grades, embeddings, DICOM: guides/other-labels.md
      - Few concept labels: guides/few-concept-labels.md
      - Wrong labels: guides/wrong-labels.md
      - Choosing a method: guides/choose-a-method.md
      - Training: guides/train.md
      - Clicking the parts: guides/parts.md
      - Unreliable annotators: guides/annotators.md
      - Tuning and comparing: guides/compare.md
      - MLflow: guides/mlflow.md
      - Predicting: guides/predict.md
      - Trusting a prediction: guides/confidence.md
      - Checking the concepts: guides/check-concepts.md
      - Revising a model: guides/revise.md
      - People's answers: guides/answers.md
      - Serving: guides/serve.md
      - Exporting: guides/export.md
      - Python: guides/python.md
      - Plug-ins: guides/plugins.md
      - A Ray cluster: guides/cluster.md
      - Kubernetes: guides/kubernetes.md
      - The papers: guides/papers.md
  - Reference:
      - Commands: reference/commands.md
      - Config keys: reference/config.md
      - Python: reference/python.md
      - reference/environment.md
      - reference/methods.md
      - reference/training.md
      - reference/papers.md
      - reference/tables.md
      - reference/images.md
      - reference/formats.md
      - reference/storage.md
  - How it works:
      - Explanations and answers: background/answers.md
      - background/parts.md
      - The audit: background/audit.md
      - Confidence: background/confidence.md
      - architecture.md
  - Results:
      - Overview and data: results/index.md
      - results/no-settings.md
      - results/concepts.md
      - results/parts.md
      - results/answers.md
      - results/wrong-labels.md
      - results/label-kinds.md
      - results/privileged.md
      - results/speed.md
      - results/scale.md
      - results/checks.md
