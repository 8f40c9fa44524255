import base64
import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import termios
import time

import pytest
from click.testing import CliRunner

import tfrfs
from tests.reference import framed, make_records, noise, parsed, write
from tfrfs.cli import cli

RECORDS = make_records(50, 5, 50)
COMMAND = [sys.executable, "-m", "tfrfs"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line, *more, code=0):
    result = CliRunner().invoke(cli, [*line.split(), *more], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def piped(line, data=b""):
    return subprocess.run([*COMMAND, *line.split()], input=data, capture_output=True, check=True).stdout


def test_pack_then_get(tmp_path):
    for name in ("in/10.txt", "in/2.txt", "in/sub/.hidden", os.fsdecode(b"in/\xff")):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(os.fsencode(name))
    for _ in range(2):  # The second run must not pack its own output.
        assert run("pack -f in in/all.gz").stdout == "wrote 4 records to in/all.gz\n"
    files = [tfrfs.decode(record) for record in tfrfs.read("in/all.gz")]
    assert [file["filename"][0] for file in files] == [b"2.txt", b"10.txt", b"sub/.hidden", b"\xff"]
    assert tfrfs.decode(run("get in/all.gz 1").stdout_bytes)["data"] == [b"in/10.txt"]
    for _ in range(2):
        assert "wrote 1 record " in run("pack -f in/sub in/sub/t-{shard}").stdout
    os.remove("in/sub/t-0")
    run("pack in/2.txt in/sub two")
    assert [tfrfs.decode(record)["filename"] for record in tfrfs.read("two")] == [[b"2.txt"], [b"sub/.hidden"]]
    run("pack --raw in/*.txt out/{shard}.zz --max-records 1")
    assert (list(tfrfs.read("out")), len(tfrfs.info("out"))) == ([b"in/2.txt", b"in/10.txt"], 2)
    assert "max_record_size" in run("pack in/2.txt x --max-record-size 3", code=1).stderr


def test_standard_input_and_output():
    packed = piped("convert - - --compression gzip", framed(RECORDS))
    assert parsed(packed) == RECORDS and packed[:2] == b"\x1f\x8b"
    assert piped("count -", packed) == b"50\n"
    assert piped("get - 3 -1", packed) == RECORDS[3] + RECORDS[-1]
    assert json.loads(piped("info - --json", packed))["shards"][0]["compression_type"] == "GZIP"
    assert parsed(piped("pack --raw - -", b"hello")) == [b"hello"]
    assert piped("verify -", packed) == b"all sound\n"
    write("a", [b"first"])
    assert parsed(piped("concat a - -", packed)) == [b"first", *RECORDS]


def test_json():
    write("a.gz", RECORDS, index=False)
    assert json.loads(run("count a.gz a.gz --json").stdout)["records"] == 100
    assert json.loads(run("info a.gz --json").stdout)["shards"][0]["indexed"] is False
    assert json.loads(run("index a.gz --json").stdout)["shards"][0]["indexed"] is True
    lines = map(json.loads, run("get a.gz 7 -1 --json").stdout.splitlines())
    assert [base64.b64decode(line["base64"]) for line in lines] == [RECORDS[7], RECORDS[-1]]
    assert 'compression_type="GZIP"' in run("info a.gz").stdout


def test_storage_options(s3):
    flags = [f"-O{key}={value}" for key, value in s3.options.items()]
    write("a", RECORDS)
    run("convert a", s3 / "a.gz", *flags, "-O", "use_ssl=false")
    assert run("count", s3.root, "-O", json.dumps(s3.options)).stdout == "50\n"
    assert "hunter2" not in run("count a -O hunter2", code=2).stderr


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("count missing", "missing: no such file"),
        ("get a 50", "record 50 is out of range"),
        ("remove a 1 5:2", "5:2 holds none of the 50 records"),
        ("remove a 70:80", "70:80 holds none"),
        ("convert a b", "b: the file exists; pass --overwrite"),
        ("pack a b", "b: the file exists"),
        ("concat a b", "b: the file exists"),
        ("remove a 0 -o b", "b: the file exists"),
        ("repair a b", "b: the file exists"),
        ("convert a c.zst", "does not write"),
        ("split a x --shards 2", "{shard}"),
        ("count nope://a", "nope"),
        ("count \x1b[2Jevil", "\\x1b[2Jevil"),
    ],
)
def test_errors_are_one_line_and_change_nothing(line, says):
    write("a", RECORDS), write("b", [b"kept"])
    stderr = run(line, code=1).stderr
    assert stderr.startswith("tfrfs: ") and says in stderr and stderr.count("\n") == 1
    assert list(tfrfs.read(["a", "b"])) == [*RECORDS, b"kept"] and sorted(os.listdir()) == [".tfrfs", "a", "b"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("append b a", [*RECORDS, b"b"]),
        ("remove a 0 10:20 -1 48:", RECORDS[1:10] + RECORDS[20:48]),
        ("concat b a a", [b"b", *RECORDS]),
        ("split a a{shard} --max-records 30", RECORDS),
    ],
)
def test_edits_and_their_dry_runs(line, expected):
    write("a", RECORDS), write("b", [b"b"])
    assert run(line, "--dry-run").stdout.startswith("would ")
    assert list(tfrfs.Reader("a*")) == RECORDS
    assert json.loads(run(line, "--json").stdout)["dry_run"] is False
    assert list(tfrfs.Reader("a?" if "split" in line else "a")) == expected


def test_split_says_what_it_would_delete():
    write("a", RECORDS)
    run("split a p{shard} --shards 3")
    run("split a p{shard} --shards 2", code=1)
    assert run("split a p{shard} --shards 2 -f -n").stdout.splitlines()[-1] == f"would delete {os.getcwd()}/p2"


def test_verify_and_repair_exit_codes(tmp_path):
    write("a", RECORDS)
    run("verify a"), run("repair a"), run("repair a sound")
    (tmp_path / "a").write_bytes(framed(RECORDS).replace(RECORDS[20], bytes(len(RECORDS[20]))))
    (problem,) = json.loads(run("verify a --json", code=1).stdout)["problems"]
    assert (problem["error"], problem["record"]) == ("CorruptError", 20)
    assert "damage remains" in run("repair a", code=1).stdout
    assert f"skipped {len(RECORDS[20]) + 16} bytes (1 record)" in run("repair a b", code=3).stdout
    assert list(tfrfs.read("b")) == RECORDS[:20] + RECORDS[21:]


def on_terminal(line, feed=lambda stdin: None):
    primary, secondary = pty.openpty()
    termios.tcsetwinsize(secondary, (24, 80))
    with subprocess.Popen(
        [*COMMAND, *line.split()], stdin=subprocess.PIPE, stdout=secondary, stderr=secondary
    ) as child:
        os.close(secondary)
        feed(child.stdin)
    shown = b""
    with contextlib.suppress(OSError), open(primary, "rb", 0) as terminal:
        while piece := terminal.read(1 << 16):
            shown += piece
    return shown


def test_a_terminal_gets_progress_and_no_binary():
    def slowly(stdin):
        for _ in range(2):
            stdin.write(framed(noise(1, 1 << 20)))
            stdin.flush()
            time.sleep(0.7)

    assert b"converting" in on_terminal("convert - a", slowly)
    write("b", [b"\x1b[2J"])
    assert b"\x1b" not in on_terminal("get b 0") and b"redirect" in on_terminal("convert b -")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_leaves_nothing_behind(number, code):
    def heed_signal():  # A shell starts background jobs with SIGINT ignored.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen([*COMMAND, "convert", "-", "a"], stdin=subprocess.PIPE, preexec_fn=heed_signal) as child:
        child.stdin.write(framed(noise(3, 1 << 20)))
        child.stdin.flush()
        child.send_signal(number)
        assert child.wait() == code
    assert os.listdir() == []


def test_a_full_or_closed_output_is_not_success():
    write("a", noise(3, 1 << 20))
    with open("/dev/full", "wb") as full:
        assert subprocess.run([*COMMAND, "get", "a", "0"], stdout=full, stderr=subprocess.DEVNULL).returncode == 1
    with subprocess.Popen([*COMMAND, "convert", "a", "-"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 141)
