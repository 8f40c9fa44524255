"""ls and unpack."""

import json
import os
import tracemalloc
from pathlib import Path

import pytest

import tfrfs
from tests.cli.test_commands import in_empty_folder, piped, run  # noqa: F401
from tests.reference import write
from tests.uploads.test_downloads import LARGE, store

FILES = {"a.txt": b"one", "cats/1.jpg": b"1", "cats/[old]/.2": b"", os.fsdecode(b"\xff\n\\"): b"odd", "large": LARGE}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("packing", ["a.gz", "a/{shard} --max-records 2", "a --index none", "a --max-record-size 16M"])
def test_unpack_is_the_inverse_of_pack(packing):
    for name, data in FILES.items():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_bytes(data)
    run(f"pack in {packing}")
    src = packing.split()[0].removesuffix("/{shard}")
    assert len(tfrfs.Reader(src)) == (70 if "16M" in packing else 5)
    result = run(f"unpack {src} out/here")
    assert (result.stdout, result.stderr) == ("wrote 5 files to out/here\n", "") and contents("out/here") == FILES


def test_pack_streams_a_file_that_it_stores_as_parts():
    Path("in").mkdir()
    with open("in/huge", "wb") as file:
        file.truncate(257 << 20)
    tracemalloc.start()
    try:
        run("pack in a.gz --level 1")
        assert tracemalloc.get_traced_memory()[1] < 128 << 20
    finally:
        tracemalloc.stop()
    assert run("ls -l a.gz").stdout.split() == [str(257 << 20), "huge"]


def test_ls():
    store("a", [("a.txt", b"earlier"), *FILES.items(), ("\x1b[2J", b"")], key="filename")
    result = run("ls a")
    assert result.stdout.splitlines() == [r"\x1b[2J", "a.txt", "cats/1.jpg", "cats/[old]/.2", "large", "\\udcff\\n\\"]
    assert "1 earlier file" in result.stderr
    assert run("ls a cats/[old]").stdout == "cats/[old]/.2\n"
    assert run("ls -l a l*").stdout.split() == [str(len(LARGE)), "large"]
    assert json.loads(run("ls --json a a.txt").stdout) == {
        "files": [{"path": "a.txt", "size": 3, "filename": "a.txt"}],
        "hidden": 1,
    }
    assert "dogs" in run("ls a dogs", code=1).stderr


def test_records_that_are_no_files_are_counted():
    write("a", [tfrfs.encode({"label": 1}), *tfrfs.read(store("b", [("x", b"1"), ("large", LARGE)]))])
    assert "passed over 1 record " in run("unpack a out").stderr and contents("out") == {"x": b"1", "large": LARGE}


def test_a_version_of_a_dataset():
    for name in "xy":
        with tfrfs.Dataset("set").writer() as writer:
            writer.write(tfrfs.encode({"filename": name, "data": b"1"}))
    assert [run(f"ls set {option}").stdout for option in ("", "--version 1")] == ["x\ny\n", "x\n"]
    run("unpack set out --version 1")
    assert contents("out") == {"x": b"1"}


def test_through_pipes():
    packed = store(Path("a.gz"), [("x", b"1")]).read_bytes()
    assert piped("ls -", packed) == b"x\n"
    piped("unpack - out", packed)
    assert contents("out") == {"x": b"1"}


def test_odd_names_stay_inside_and_none_is_lost(tmp_path):
    expected = [
        ("../x", "__/x"),
        ("a/../../../y", "a~1/__/__/__/y"),
        (f"{tmp_path}/z", f"{str(tmp_path)[1:]}/z"),
        ("a", "a"),
        ("a/b", "a~1/b"),
        ("", "unnamed~1"),
        ("", "unnamed"),
        ("..", "__~1"),
        ("c.jpg", "c~3.jpg"),
        ("c.jpg", "c.jpg"),
        ("./c.jpg", "c~2.jpg"),
        ("c~1.jpg", "c~1.jpg"),
        ("\x1b\0", "\x1b_"),
        ("é" * 300 + ".png", "é" * 100 + ".png"),
        ("d/" * 5000 + "e", "e"),
    ]
    store("packed", [(name, b"%d" % number) for number, (name, _) in enumerate(expected)], key="filename")
    result = run("unpack packed out/in")
    written = {path: b"%d" % number for number, (_, path) in enumerate(expected)}
    assert contents("out") == {f"in/{path}": data for path, data in written.items()}
    assert sorted(os.listdir()) == [".tfrfs", "out", "packed"]
    assert len(result.stderr.splitlines()) == 12 and "\x1b" not in result.stderr
    renamed = json.loads(run("unpack packed again --json").stdout)["renamed"]
    assert [(file["filename"], file["path"]) for file in renamed] == [pair for pair in expected if pair[0] != pair[1]]


def test_files_are_replaced_only_when_asked():
    store("a", [("new", b"1"), ("old", b"2")])
    Path("out").mkdir()
    Path("out/old").write_bytes(b"mine")
    Path("out/old").chmod(0o600)
    assert "out/old: the file exists; pass --overwrite" in run("unpack a out", code=1).stderr
    assert contents("out") == {"old": b"mine"}
    run("unpack -f a out")
    assert contents("out") == {"new": b"1", "old": b"2"} and Path("out/old").stat().st_mode & 0o777 == 0o600


def test_no_link_in_the_target_is_followed():
    Path("outside").mkdir()
    Path("outside/kept").write_bytes(b"kept")
    Path("out").mkdir()
    for name, target in {"folder": "../outside", "file": "../outside/kept", "dangling": "../outside/new"}.items():
        Path("out", name).symlink_to(target)
    os.link("outside/kept", "out/hard")
    for name in ("folder/kept", "folder/new/deep", "dangling/x"):
        assert "symbolic link" in run("unpack -f", store("a", [("first", b""), (name, b"x")]), "out", code=1).stderr
    assert not Path("out/first").exists()
    run("unpack", store("a", [("dangling", b"x")]), "out", code=1)
    Path("by-link").symlink_to("out")
    run("unpack -f", store("a", [(name, b"x") for name in ("file", "dangling", "hard")]), "by-link")
    assert contents("outside") == {"kept": b"kept"} and Path("out/file").read_bytes() == b"x"


def test_a_file_that_fails_leaves_the_old_one():
    records = list(tfrfs.read(store("a", [("large", LARGE)])))
    write("b", records[:30] + records[31:])
    assert "missing" in run("unpack b out", code=1).stderr and contents("out") == {}
    Path("out/large").write_bytes(b"mine")
    assert "missing" in run("unpack -f b out", code=1).stderr and contents("out") == {"large": b"mine"}


def test_to_a_bucket(s3):
    files = {"a/b": b"1", "../c": b"2", "large": LARGE}
    command = ["unpack", store("a", files.items()), s3 / "out", "-O", json.dumps(s3.options)]
    s3.put("out/large", b"mine")
    assert "the file exists" in run(*command, code=1).stderr and s3.names() == ["out/large"]
    run(*command, "-f")
    assert {name: s3.get(name) for name in s3.names()} == {f"out/{n.replace('..', '__')}": files[n] for n in files}
