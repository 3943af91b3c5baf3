# The hooks use the tools in .venv, so they agree with `make lint`. Install them with `.venv/bin/pre-commit install`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, pyi]
      - id: imports
        name: imports point one way
        entry: .venv/bin/lint-imports
        language: system
        types: [python]
        pass_filenames: false
      - id: stored-formats
        name: fixtures of stored formats are never changed
        entry: git diff --cached --diff-filter=MDR --exit-code --name-status -- tests/formats/v* tests/formats/sweep-v*
        language: system
        always_run: true
        pass_filenames: false
