channels:
- conda-forge
dependencies:
- python=3.11.7
- pip
- pip:
  - wheels/cbm_tram-0.2.0-0517956d9d134-py3-none-any.whl
name: mlflow-env
