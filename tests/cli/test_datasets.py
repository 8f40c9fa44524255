import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

import tfrfs
from tests.cli.test_commands import COMMAND, in_empty_folder, run  # noqa: F401
from tests.cli.test_tail import RECORDS, following, texts
from tests.reference import parsed, write


def answer(line, *more):
    return json.loads(run(line, *more, "--json").stdout)


@pytest.fixture
def three_versions():
    for number in range(3):
        run(f"dataset append {write(f'in{number}', RECORDS[number * 10 :][:10])} d")


def test_a_datasets_life():
    write("d/a", RECORDS[:10])
    assert "no dataset" in run("dataset history d", code=1).stderr
    assert run("dataset adopt d").stdout == "version 1 has 10 records in 1 shard\n"
    line = f"dataset append {write('more.gz', RECORDS[10:])} d --id x --max-records 15 --metadata", '{"by": "ann"}'
    assert answer(*line) == {"version": 2, "records": 30, "shards": 3, "is_duplicate": False}
    assert answer(*line)["is_duplicate"] and run("dataset version d").stdout == "2\n"
    assert answer("dataset version d")["metadata"] == {"by": "ann"}
    assert answer("dataset remove d 0:5 -1 --version 1")["removed"] == 6
    kept = RECORDS[5:9] + RECORDS[10:]
    assert answer("dataset compact d")["fewer_shards"] == 2 and texts(run("cat d").stdout) == kept
    assert answer("dataset restore d 2") == {"version": 5, "records": 30, "shards": 3}
    assert parsed(Path(run("dataset files d --version 4").stdout.strip()).read_bytes()) == kept
    run("dataset export d out/t-{shard} --version 3")
    assert list(tfrfs.read("out")) == kept and "--overwrite" in run("dataset export d out/t-{shard}", code=1).stderr
    run(f"dataset append {write('last', RECORDS[:1])} d --replace")
    assert "may be left" in run("dataset vacuum d").stdout and answer("dataset vacuum d --older-than 0")["is_erased"]
    operations = [one["operation"] for one in answer("dataset history d")]
    assert operations == ["adopt", "append", "remove", "compact", "restore", "replace", "vacuum"]
    assert run("dataset history d -n 6").stdout.splitlines()[1].split()[3:] == ["append", "20", "0", "30", "3", "x"]
    assert "vacuum" in run("cat d --version 2", code=1).stderr


@pytest.mark.usefixtures("three_versions")
def test_every_reading_command_takes_a_version():
    assert run("count d --version 2").stdout == "20\n" and answer("info d --version 1")["records"] == 10
    assert run("get d -1 --version 2").stdout_bytes == RECORDS[19] and answer("verify d --version 1")["ok"]
    assert texts(run("head d -n 99 --version 1").stdout) == texts(run("cat d --version 1").stdout) == RECORDS[:10]
    assert texts(run("tail d -n 12 --version 2").stdout) == RECORDS[8:20]
    for command in (
        "convert d o1",
        "concat d o2",
        "append d o3",
        "split d o4/{shard} --shards 2",
        "dataset append d o5",
    ):
        run(f"{command} --version 2")
    assert [list(tfrfs.read(f"o{number}")) for number in range(1, 6)] == [RECORDS[:20]] * 5
    assert "versions 1 to 3" in run("count d --version 4", code=1).stderr
    assert "no dataset" in run("count in0 --version 1", code=1).stderr
    Path("a.txt").write_text("text"), run("pack a.txt d -f"), run("dataset restore d 1")
    assert run("ls d --version 4").stdout == "a.txt\n"
    assert "one dataset" in run("count d in0 --version 1", code=2).stderr


def test_commands_that_write_add_one_commit():
    Path("a.txt").write_text("text"), Path("rows.csv").write_text("n\n1\n2\n")
    run(f"dataset append {write('in', RECORDS)} d")
    for command in (
        "pack a.txt d",
        "convert rows.csv d",
        "convert in d --max-records 20",
        "append in d",
        "pack a.txt d -f",
    ):
        run(command)
    assert [(one["records"], one["shards"]) for one in answer("dataset history d")[1:]] == [
        *((31, 2), (33, 3), (63, 5), (93, 6), (1, 1))
    ]


@pytest.mark.usefixtures("three_versions")
def test_follow_gives_each_record_once():
    run("dataset compact d")
    assert texts(run("dataset follow d --after 1 --timeout 0").stdout) == RECORDS[10:]


@pytest.mark.usefixtures("three_versions")
def test_tail_follows_a_dataset_through_rewrites():
    dataset = tfrfs.Dataset("d")
    with following("d") as process:
        try:
            assert texts(process.stdout.readline()) == RECORDS[-1:]
            for record in (b"new", b"newer"):
                dataset.compact()
                with dataset.writer() as writer:
                    writer.write(record)
                assert texts(process.stdout.readline()) == [record]
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.communicate() == (b"", b"")


def test_build_goes_on_after_a_failure():
    os.mkdir("jobs")
    Path("jobs/lines.py").write_text(
        "def of(name):\n    print(name, flush=True)\n    yield from open(name, 'rb').read().split()"
    )
    Path("a").write_text("1 2"), Path("items").write_bytes("\ufeffb é\r\n\r\n".encode())
    command = [*COMMAND, "dataset", "build", "jobs/lines.py:of", "a", "d", "--items-from", "items", "-j", "1"]
    failed = subprocess.run(command, capture_output=True, text=True)
    assert failed.returncode == 1 and "item 1, 'b é'" in failed.stderr and failed.stderr.count("\n") == 1
    Path("b é").write_text("3")
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == "b é\nversion 1 has 3 records in 2 shards\n" and list(tfrfs.read("d")) == [b"1", b"2", b"3"]


@pytest.mark.usefixtures("three_versions")
@pytest.mark.parametrize(
    ("line", "code", "says"),
    [
        ("vacuum d --older-than 7", 2, "such as"),
        ("append in0 d --metadata {", 2, "JSON"),
        ("append in0 d --metadata [1]", 1, "mapping"),
        ("append in0 in1", 1, "is a file"),
        ("remove d 30", 1, "out of range"),
        ("restore d 9", 1, "no version 9"),
        ("build json d", 2, "no items"),
        ("build json a d", 2, "module:name"),
        ("build missing.py:f a d", 1, "missing"),
        *((f"{name} nowhere", 1, "no dataset") for name in ("version", "files", "compact", "vacuum")),
    ],
)
def test_mistakes_change_nothing(line, code, says):
    assert says in run(f"dataset {line}", code=code).stderr
    assert tfrfs.Dataset("d").version == 3 and not os.path.exists("nowhere")
