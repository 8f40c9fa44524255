import functools
import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from datetime import timedelta
from pathlib import Path

import psutil
import pytest

import tfrfs
from tests.servers import wait_until
from tfrfs.dataset import building
from tfrfs.dataset.work_digest import work_digest

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def records_of(item, tag=b""):
    """Logs its calls. A file named for the item makes it fail, in the way that the file says."""
    with open("calls", "a") as log:
        print(item, file=log)
    yield b"%d a%b" % (item, tag)
    if (trouble := Path(f"fail-{item}")).exists():
        exec(trouble.read_text())
    yield b"%d b%b" % (item, tag)


def expected(items, tag=b""):
    return [b"%d %b%b" % (item, part, tag) for item in items for part in (b"a", b"b")]


def calls():
    """The items begun since the last call."""
    found = sorted(map(int, Path("calls").read_text().split()))
    Path("calls").write_text("")
    return found


def fail_at(item, items=range(8), function=records_of, url="d", **options):
    Path(f"fail-{item}").write_text("raise KeyError('bad')")
    with pytest.raises(KeyError) as caught:
        tfrfs.build(function, items, url, 1, **options)
    os.remove(f"fail-{item}")
    calls()
    return caught.value


@pytest.mark.parametrize("where", ["local", "memory", "strict_s3"])
def test_one_commit_in_the_order_of_the_items(request, where):
    place, done = request.getfixturevalue(where), []
    assert tfrfs.build(records_of, iter(range(9)), place / "d", 3, progress=done.append, **place.kw) == 1
    assert list(tfrfs.read(place / "d", **place.kw)) == expected(range(9)) and sum(done) == 9
    assert not [name for name in place.names() if "/builds/" in name]


def test_many_items_share_shards_and_the_options_are_a_writers():
    dataset = tfrfs.Dataset("d")
    tfrfs.build(lambda item: [b"%d" % item] * (item % 2), range(3000), dataset, compression="gzip", metadata={"a": 1})
    assert list(tfrfs.read("d")) == [b"%d" % item for item in range(1, 3000, 2)] and len(dataset.files()) <= 256
    assert dataset.metadata == {"a": 1} and tfrfs.info("d")[0].compression == "gzip"
    assert tfrfs.build(records_of, [1], "d") == 2 and len(tfrfs.Reader("d")) == 1502
    assert [tfrfs.build(records_of, [2], "d", mode="w", id="once") for _ in range(2)] == [3, 3]
    assert list(tfrfs.read("d")) == expected([2])
    assert tfrfs.build(records_of, [], "empty") == 1 and list(tfrfs.read("empty")) == []


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


@pytest.mark.parametrize(
    ("trouble", "kind", "says"),
    [
        ("raise KeyError('bad')", KeyError, "item 5"),
        ("sys.exit(0)", RuntimeError, "SystemExit"),
        ("raise Unpicklable(1, 2)", RuntimeError, "Unpicklable"),
        ("os.kill(os.getpid(), signal.SIGKILL)", ChildProcessError, "died"),
    ],
)
def test_a_failure_commits_nothing_and_the_next_run_goes_on(trouble, kind, says):
    tfrfs.build(records_of, [100], "d")
    Path("fail-5").write_text(trouble)
    with pytest.raises(kind, match=f"(?s){says}.*Nothing was committed"):
        tfrfs.build(records_of, range(12), "d", 1)
    assert tfrfs.Dataset("d").version == 1 and list(tfrfs.read("d")) == expected([100])
    os.remove("fail-5"), calls()
    assert tfrfs.build(records_of, range(12), "d", 3) == 2
    assert calls()[0] == 5 and list(tfrfs.read("d")) == expected([100, *range(12)])


@pytest.mark.parametrize("change", ["function", "items", "options", "vacuum"])
def test_other_work_is_never_reused(change):
    fail_at(5, function=functools.partial(records_of, tag=b"x"))
    tag, items = b"y" if change == "function" else b"x", range(8)[:: -1 if change == "items" else 1]
    if change == "vacuum":
        tfrfs.Dataset("d").writer().close()
        gc.collect()  # The failed build counts as running while its traceback lives.
        assert tfrfs.Dataset("d").vacuum(timedelta(0)).deleted
    tfrfs.build(functools.partial(records_of, tag=tag), items, "d", max_records=1 if change == "options" else None)
    assert calls() == list(range(8)) and list(tfrfs.read("d")) == expected(items, tag)


def test_an_item_whose_file_has_changed_is_done_again():
    names = [f"{number}.txt" for number in range(4)]
    for name, text in zip(names, ["0", "1", "2", "x"], strict=True):
        Path(name).write_text(text)
    function = lambda name: records_of(int(Path(name).read_text()))  # noqa: E731
    with pytest.raises(ValueError, match=r"3\.txt"):
        tfrfs.build(function, names, "d", 1)
    calls(), Path("1.txt").write_text("11"), Path("3.txt").write_text("3")
    tfrfs.build(function, names, "d")
    assert calls() == [3, 11] and list(tfrfs.read("d")) == expected([0, 11, 2, 3])


def test_work_that_cannot_be_compared_is_not_reused_and_the_error_says_so():
    lock = threading.Lock()
    function = lambda item: lock and records_of(item)  # noqa: E731
    assert "lock" in fail_at(5, function=function).__notes__[-1]
    tfrfs.build(function, range(8), "d")
    assert calls() == list(range(8))


def test_a_run_that_died_after_its_commit_adds_nothing_again(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(building._Job, "forget", lambda self: None)
        tfrfs.build(records_of, range(4), "d")
    tfrfs.Dataset("d").compact()
    tfrfs.Dataset("d").vacuum(timedelta(0))
    assert tfrfs.build(records_of, range(4), "d") == 1 and list(tfrfs.read("d")) == expected(range(4))


@pytest.mark.parametrize(
    ("arguments", "kind", "says"),
    [
        ((records_of, "in/*.txt", "d"), TypeError, "many items"),
        ((range(3), records_of, "d"), TypeError, "function"),
        ((records_of, [1], "d", 0), ValueError, "workers"),
        ((lambda item: b"record", [1], "d"), TypeError, "must yield"),
        ((lambda item: [{"a": 1}], [1], "d"), TypeError, "tfrfs.encode"),
    ],
)
def test_misuse(arguments, kind, says):
    with pytest.raises(kind, match=says):
        tfrfs.build(*arguments)


SCRIPT = """
import multiprocessing, os, sys, time, tfrfs
import helper

LABELS = {"cat", "dog", "bird", "fish"}

def make(item):
    with open("calls", "a") as log:
        print(item, file=log)
    while item == 3 and os.path.exists("hang"):
        time.sleep(0.05)
    yield b"%d %d %d" % (item, len(LABELS), helper.scale(item))

if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    tfrfs.build(make, range(6), "d", 1)
"""


@pytest.mark.parametrize(
    ("method", "ending", "edited"),
    [("fork", signal.SIGKILL, False), ("spawn", signal.SIGINT, False), ("fork", signal.SIGINT, True)],
)
def test_a_program_that_is_stopped_leaves_no_worker_and_goes_on_unless_it_was_edited(method, ending, edited):
    Path("main.py").write_text(SCRIPT), Path("hang").touch()
    Path("helper.py").write_text("def scale(item): return 2 * item")
    environment = os.environ | {"PYTHONPATH": str(Path(tfrfs.__file__).parents[1])}
    command = [sys.executable, "main.py", method]
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as process:
        try:
            while "3" not in wait_until(Path("calls").read_text):
                time.sleep(0.02)
            workers = psutil.Process(process.pid).children()
        finally:
            process.send_signal(ending)
    while any(worker.is_running() and worker.status() != "zombie" for worker in workers):
        time.sleep(0.02)
    assert tfrfs.Dataset("d").version == 0
    os.remove("hang"), calls()
    if edited:
        Path("helper.py").write_text("def scale(item): return 30 * item")
    subprocess.run(command, env=environment, check=True)
    assert calls() == list(range(0 if edited else 3, 6))
    assert list(tfrfs.read("d")) == [b"%d 4 %d" % (item, item * (30 if edited else 2)) for item in range(6)]


PROGRAM = """
import dataclasses, enum, functools, re, numpy as np
SIZE, TABLE, PATTERN = 1, np.arange(10), re.compile("a+")
class Kind(enum.Enum):
    A = 2
@dataclasses.dataclass
class Config:
    scale: int = 3
    def apply(self): return 4
    @property
    def width(self): return 5
    @staticmethod
    def height(): return 6
@functools.cache
def helper(n): return helper(n - 1) if n else 7
def outer(captured):
    def function(item, default=8, *, keyword=9):
        return [helper(SIZE) for _ in TABLE], Config(11), Kind.A, captured, PATTERN, item in {"12", "x"}
    return function
function = outer(13)
"""


def digest_of(program):
    exec(textwrap.dedent(program), space := {"__name__": "__main__"})
    return work_digest(space["function"])


def test_the_digest_sees_all_that_a_function_reaches_and_no_more():
    usual = digest_of(PROGRAM)
    assert digest_of(f"# A comment.\nUNUSED = 1\n{PROGRAM}") == usual
    for old in [*map(str, range(2, 14)), "PATTERN = 1", "a+"]:
        assert digest_of(PROGRAM.replace(old, f"{old}0", 1)) != usual, old
