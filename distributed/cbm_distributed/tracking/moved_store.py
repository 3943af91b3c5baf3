"""Repairs a local MLflow store after its folder was moved or copied. MLflow stores absolute paths to artifacts."""

import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote

ARTIFACTS = "mlruns"  # the folder beside the database
# MLflow has no call that changes these columns.
COLUMNS_WITH_PATHS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def repair_artifact_paths(database: Path) -> None:
    """Update the artifact paths in the SQLite `database` to point into the `mlruns` folder beside it.

    Only paths of artifacts that this folder holds are changed. Nothing is written unless a path changes.
    """
    folder = database.parent / ARTIFACTS
    if not (database.is_file() and folder.is_dir()):
        return
    with closing(sqlite3.connect(database, timeout=30)) as connection, connection:
        tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
        for table, column in COLUMNS_WITH_PATHS:
            if table not in tables:
                continue
            rows = connection.execute(f"SELECT rowid, {column} FROM {table} WHERE {column} IS NOT NULL").fetchall()
            changes = [(new, row) for row, old in rows if (new := _new_location(old, folder))]
            if changes:
                connection.executemany(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", changes)


def _new_location(old: str, folder: Path) -> str | None:
    """Return the URI in `folder` that replaces the path `old` in another `mlruns` folder, or None to keep it."""
    if not old.startswith(("file:", "/")):
        return None
    path = Path(unquote(old.removeprefix("file:").removeprefix("//")) if old.startswith("file:") else old)
    before, found, after = f"{path}/".rpartition(f"/{ARTIFACTS}/")
    if not found or Path(before, ARTIFACTS) == folder or not (folder / after).exists():
        return None
    return (folder / after).as_uri()
