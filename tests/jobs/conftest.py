import signal
import subprocess
import sys

import pytest

from cbm_jobs import cli


@pytest.fixture
def cbm(monkeypatch, capsys):
    """Runs `cbm` in this process, which saves importing PyTorch each time."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["cbm", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            cli.main()
        return subprocess.CompletedProcess(arguments, end.value.code, *capsys.readouterr())

    return run
