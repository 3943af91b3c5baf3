channels:
- conda-forge
dependencies:
- python=3.11.7
- pip
- pip:
  - wheels/cbm_tram-0.2.0-01b7396296655-py3-none-any.whl
name: mlflow-env
