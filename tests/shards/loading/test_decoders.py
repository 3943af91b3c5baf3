"""Decoders in processes of their own: the same batches as threads give, and what happens when something ends."""

import mmap
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import toy
from cbm_core import CbmError, UserError
from cbm_core.ranks import Ranks, Worker
from cbm_distributed.worker.stage_data import open_loader
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset
from cbm_shards.loading.decoder import Decoder
from cbm_shards.loading.decoder_server import MemoryLayout
from tracked import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere decoders are threads")
OPTIONS = {"batch_size": 10, "image_size": 16, "augment": "jitter-crop-flip", "threads": 2}
in_processes = toy.decoding_in_processes


def decoders(parent=None):
    found = []
    for process in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "decoder_server" in " ".join(process.cmdline()):
                found.append(process)
    return found


def have_ended(processes):
    def has_ended(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(has_ended, processes))


def contents(batches):
    return [(batch.sample.tolist(), batch.label.tolist(), batch.image.numpy().tobytes()) for batch in list(batches)]


def test_any_sequence_of_passes_gives_what_new_loaders_give_with_the_same_processes(data):
    passes = [(0, 0), (1, 0), (2, 0), (7, 3), (7, 0), (8, 4), (9, 5), (9, 0)]
    options = {**OPTIONS, "rank": 1, "world_size": 2, "batch_size": 12}  # the last batch leaves this rank nothing
    expected = [contents(Loader(data, **options).batches(*cursor)) for cursor in passes]
    threads = set(threading.enumerate())
    seen = set()
    with in_processes():
        loader = Loader(data, **options)
        for cursor, batches in zip(passes, expected, strict=True):
            assert contents(loader.batches(*cursor)) == batches
            seen |= set(decoders())
    assert len(seen) == 3  # a supervisor and two decoders
    assert set(threading.enumerate()) <= threads
    assert contents(pickle.loads(pickle.dumps(loader)).batches(1)) == expected[1]
    del loader
    assert not any(process.is_running() for process in seen)


def test_two_passes_at_once_and_leaving_one_early(data):
    expected = [contents(Loader(data, **OPTIONS).batches(epoch)) for epoch in (0, 1)]
    with in_processes():
        loader = Loader(data, **OPTIONS)
        assert [contents(batches) for batches in zip(*zip(loader, loader, strict=True), strict=True)] == expected
        for _ in loader:
            assert len(decoders()) == 3
            break
        assert not decoders()


def test_sixteen_bit_pixels_and_changing_sizes_pass_through_shared_memory(tmp_path):
    (tmp_path / "source").mkdir()
    rows = [{"image": f"{n}.png", "label": n, "split": "train"} for n in range(3)]
    for n in range(3):
        Image.fromarray(np.full((20, 20), 20000 * n + 1, np.uint16)).save(tmp_path / f"source/{n}.png")
    samples = Dataset(toy.packed(tmp_path, rows, split="split")).samples("train")
    config = toy.config(settings={"train_sizes": [9, 31, 12], "batch_size": 1, "epochs": 2, "augment": "none"})
    with (
        in_processes(),
        open_loader(samples, config, Worker(Ranks(), 1), training=True).keep_decoders_running() as loader,
    ):
        batches = [*loader.batches(0), *loader.batches(1)]
        assert len(decoders()) == 2
    assert not decoders()
    assert [batch.image.shape[-1] for batch in batches] == [9, 9, 31, 31, 12, 12]
    assert all(np.unique(batch.image.numpy()).tolist() == [20000 * batch.label + 1] for batch in batches)


@pytest.mark.parametrize("victim", [0, -1], ids=["the supervisor", "a decoder"])
def test_a_killed_decoder_is_an_error_and_the_next_pass_has_new_ones(data, victim):
    expected = contents(Loader(data, **OPTIONS).batches(1))
    with in_processes():
        loader = Loader(data, **OPTIONS)
        list(loader)
        for process in (before := decoders()):
            process.send_signal(signal.SIGTERM)  # as a scheduler does to a whole job, which then needs its last batch
        assert contents(loader) == expected
        before[victim].kill()
        wait_for(partial(have_ended, before), 30, 0.02)
        with pytest.raises(CbmError, match="A decoder process was ended by SIGKILL, which usually means that memory"):
            list(loader)
        assert contents(loader.batches(1)) == expected


def test_a_death_is_noticed_by_a_program_that_ignores_its_children(data):
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with in_processes():
            list(loader := Loader(data, **OPTIONS))
            (processes := decoders())[-1].kill()
            wait_for(partial(have_ended, processes), 30, 0.02)
            with pytest.raises(CbmError, match="A decoder process ended"):
                list(loader)
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_slots_of_over_two_gigabytes_lie_side_by_side():
    layout = MemoryLayout(slots=2, batch_size=4096, image_size=448, dtype=np.dtype(np.uint8))
    memory = mmap.mmap(-1, layout.bytes)  # never touched, so it takes no room
    (first, pixels), (second, later) = (layout.slot(memory, slot, 4096, 448) for slot in (0, 1))
    starts = [part.ctypes.data - first.ctypes.data for part in (second, pixels, later)]
    assert starts == [4096 * 8, 2 * 4096 * 8, 2 * 4096 * 8 + 4096 * 448 * 448 * 3]


def test_a_damaged_image_is_named_when_its_batch_is_due(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    samples = Dataset(copy).samples("train")
    shard, offset, *_ = samples.index.item(25)
    with samples.shards[shard].path.open("r+b") as file:
        file.seek(offset + 40)
        file.write(b"damage")
    with in_processes():
        batches = iter(Loader(copy, **OPTIONS, shuffle=False))
        assert [next(batches).sample.tolist() for _ in range(2)] == [list(range(10)), list(range(10, 20))]
        with pytest.raises(UserError, match=f"is damaged: the image at byte {offset:,} differs"):
            next(batches)
    assert not decoders()


def test_the_next_epoch_and_the_evaluation_are_decoded_before_they_are_asked_for(data, monkeypatch):
    filled = []
    fill = Decoder.fill
    monkeypatch.setattr(Decoder, "fill", lambda *given: fill(*given) or filled.append((given[2], len(given[1]))))
    dataset = Dataset(data)
    config = toy.config(settings=toy.RANDOM_VIEWS)
    worker = Worker(Ranks(), 1)
    with open_loader(dataset.samples("val"), config, worker).keep_decoders_running():
        wait_for(lambda: (0, 11) in filled, 30, 0.01)
    filled.clear()
    with open_loader(dataset.samples("train"), config, worker, training=True).keep_decoders_running() as train:
        list(train.batches(4))
        wait_for(lambda: len(filled) == 7, 30, 0.01)
        assert filled == [(4, 16)] * 3 + [(4, 1)] + [(5, 16)] * 3


@pytest.mark.full
def test_decoders_survive_a_fork_and_end_with_a_killed_program(data, tmp_path):
    """The script has no `__main__` guard. Its decoders use neither /dev/shm nor PyTorch."""
    (script := tmp_path / "script.py").write_text(
        "import os, sys, time\n"
        "from cbm_shards import Loader\n"
        f"loader = Loader({str(data)!r}, batch_size=8, image_size=300, threads=2)\n"
        "first = sum(batch.image.sum() for batch in loader)\n"
        "if not os.fork():\n"
        "    del loader\n"
        "    os._exit(0)\n"
        "os.wait()\n"
        "print(bool(first == sum(batch.image.sum() for batch in loader)), flush=True)\n"
        "time.sleep(600)\n"
    )
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True, env=environment) as program:
        try:
            assert program.stdout.readline() == "True\n"
            processes = decoders(program.pid)
            assert len(processes) == 3
            for process in processes:
                mapped = [part.path for part in process.memory_maps()]
                assert not any(path.startswith("/dev/shm") or "libtorch" in path for path in mapped)
        finally:
            program.kill()
    wait_for(partial(have_ended, processes), 30, 0.02)


def test_training_reaches_the_same_weights_as_with_threads(data, tmp_path):
    config = toy.config("tram", {**toy.RANDOM_VIEWS, "train_sizes": [12, 16], "epochs": 2})
    expected = toy.train_here(config, data, tmp_path / "threads")
    with in_processes():
        assert toy.train_here(config, data, tmp_path / "processes") == expected
    assert not decoders()
    torch.testing.assert_close(toy.weights(tmp_path / "processes"), toy.weights(tmp_path / "threads"), atol=0, rtol=0)
