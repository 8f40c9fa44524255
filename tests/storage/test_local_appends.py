"""An append to a local file is all or nothing, to every reader."""

import os
import shutil
import time

import pytest

import tfrfs
from tests.reference import make_records, noise, parsed, run_python, write
from tests.storage.test_crashes import in_child

OLD, MORE = make_records(300, 8, 200), noise(3, 200_000)


def crashed_append(path):
    code = """
        import os, sys, tfrfs
        writer = tfrfs.Writer(sys.argv[1], "a")
        writer.write_many([os.urandom(1 << 20)] * 9)
        tfrfs.storage.local_stages.copy_in_kernel = lambda *args: os._exit(1)
        writer.close()
    """
    size = write(path, OLD).stat().st_size
    run_python(code, path)
    assert path.stat().st_size > size
    return path


def test_a_crashed_append_is_reported_and_survives_a_copy(tmp_path):
    crashed_append(tmp_path / "here/a")
    path = shutil.copytree(tmp_path / "here", tmp_path / "there") / "a"
    assert list(tfrfs.Reader(path)) == OLD
    assert ["tfrfs repair" in str(problem) for problem in tfrfs.verify(path)] == [True]
    tfrfs.remove(path, [0])
    assert parsed(path.read_bytes()) == OLD[1:] and not list(path.parent.glob(".tfrfs/*.journal"))


def test_a_journal_never_cuts_another_file(tmp_path):
    path = crashed_append(tmp_path / "a")
    path.write_bytes(write(tmp_path / "b", MORE).read_bytes())
    tfrfs.repair(path)
    assert parsed(write(path, [b"more"], "a").read_bytes()) == [*MORE, b"more"]


@pytest.mark.parametrize("mode", "wa")
def test_running_out_of_space(tmp_path, mode):
    code = """
        import os, resource, sys, tfrfs
        resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, 3 << 20))
        with tfrfs.Writer(sys.argv[1], sys.argv[2]) as writer:
            writer.write_many([os.urandom(1 << 20)] * 4)
    """
    path = write(tmp_path / "a", OLD)
    assert f"File too large: '{path}'" in run_python(code, path, mode).stderr
    assert parsed(path.read_bytes()) == OLD and os.listdir(tmp_path / ".tfrfs") == ["a.idx"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("suffix", [".gz", ".zz"])
def test_racing_processes_lose_no_append(tmp_path, suffix):
    path = write(tmp_path / f"a{suffix}", [b"start"])

    def append_all(worker):
        for number in range(15):
            while True:
                try:
                    write(path, [b"%d %d" % (worker, number)], "a")
                    break
                except tfrfs.ConflictError:
                    time.sleep(0.001)

    children = {in_child(lambda: append_all(worker)) for worker in range(3)}  # noqa: B023
    while children := {pid for pid in children if not os.waitpid(pid, os.WNOHANG)[0]}:
        try:
            assert next(tfrfs.read(path)) == tfrfs.Reader(path)[0] == b"start"
        except tfrfs.ConflictError:
            assert suffix == ".zz"  # Only a rewrite replaces the file under a reader.
    assert sorted(tfrfs.Reader(path)) == sorted([b"start", *(b"%d %d" % (w, n) for w in range(3) for n in range(15))])
    assert tfrfs.verify(path) == []
