"""Killed processes, full disks and shared caches. FOVEATE_KILLS sets the kills for each task."""

import errno
import multiprocessing
import os
import random
import shutil
import socket
import time
from functools import partial
from pathlib import Path

import pytest
import tiny_runs
from tag_data import draw_tag_image
from tiny_runs import TASKS, read_weights

import foveate

KILL_COUNT = int(os.environ.get("FOVEATE_KILLS", 1))


def start_training(arguments, model_directory, cache_directory):
    """Return a process that has finished its imports and is starting to train."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["foveate.api", "torch._dynamo"])
    started = context.Event()
    process = context.Process(
        target=tiny_runs.train_in_subprocess,
        args=(arguments, model_directory, cache_directory, started),
    )
    process.start()
    assert started.wait(300)
    return process


def wait_for_exit_code(process):
    process.join()
    return process.exitcode


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_run_killed_at_a_random_time_resumes_to_the_same_weights(task, tmp_path, empty_cache):
    arguments, generator = tiny_runs.prepare_tiny_run(task, tmp_path / "data"), random.Random(0)
    start_time = time.monotonic()
    # This process has another hash seed than the children, and so another set order.
    foveate.train(**arguments, out=tmp_path / "uninterrupted")
    duration, kill_count = time.monotonic() - start_time, 0
    while kill_count < KILL_COUNT:
        out, cache = tmp_path / f"model-{kill_count}", tmp_path / f"cache-{kill_count}"
        initial_count = kill_count
        while True:  # Each resumed run may be killed again.
            process = start_training(arguments, out, cache)
            timeout = generator.uniform(0.1, 0.9) * duration if kill_count < KILL_COUNT else None
            process.join(timeout)
            process.kill()
            if wait_for_exit_code(process) >= 0:
                break
            kill_count += 1
        assert process.exitcode == 0
        assert read_weights(out) == read_weights(tmp_path / "uninterrupted")
        assert len(list(out.iterdir())) == 2
        if kill_count == initial_count:  # The run ended before its timeout.
            duration *= 0.9
        for directory in (out, cache):
            shutil.rmtree(directory, ignore_errors=True)


def test_concurrent_runs_share_a_cache(tmp_path):
    arguments = tiny_runs.prepare_tiny_run("tag", tmp_path / "data")
    processes = [start_training(arguments, tmp_path / name, tmp_path / "cache") for name in "ab"]
    assert list(map(wait_for_exit_code, processes)) == [0, 0]
    assert read_weights(tmp_path / "a") == read_weights(tmp_path / "b")


@pytest.mark.parametrize("max_checkpoint_count", [0, 2, 4])
def test_full_disk_leaves_the_previous_model_intact(train_tiny, tmp_path, max_checkpoint_count):
    train = partial(train_tiny, device="cpu")
    previous, write_bytes, written_paths = train(), Path.write_bytes, []

    def write_until_full(path, content):
        """Fail after `max_checkpoint_count` checkpoints, and at the latest on the weights."""
        if path.parent == tmp_path / "model":
            written_paths.append(path)
            if len(written_paths) > max_checkpoint_count or b"run_fingerprint" not in content:
                write_bytes(path, content[:100])
                raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_full)
        with pytest.raises(foveate.FoveateError, match="No space left on device"):
            train(seed=1, overwrite=True)
    assert len(written_paths) >= max_checkpoint_count
    loaded = foveate.load(tmp_path / "model", device="cpu")
    assert loaded.predict(draw_tag_image()) == previous.predict(draw_tag_image())
    train(seed=1, overwrite=True, resume=True)
    train(seed=1, out="uninterrupted")
    assert read_weights(tmp_path / "model") == read_weights(tmp_path / "uninterrupted")


def test_downloaded_backbone_needs_no_network(tagger_directory, train_tiny, monkeypatch):
    requests = []

    def raise_unreachable(*address, **_):
        requests.append(address)
        raise OSError(errno.ENETUNREACH, "Network is unreachable")

    monkeypatch.setattr(socket, "getaddrinfo", raise_unreachable)
    monkeypatch.setattr(socket.socket, "connect", raise_unreachable)
    monkeypatch.setattr(socket.socket, "send", raise_unreachable)
    monkeypatch.setattr("timm.models._hub.hf_hub_download", raise_unreachable)
    train_tiny()
    assert foveate.load(tagger_directory).predict(draw_tag_image((9, 9))).labels[0].name == "square"
    assert not requests
