import json
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

import tfrfs
from tests.cli.test_commands import in_empty_folder, piped, run  # noqa: F401
from tests.reference import write

RECORDS = [tfrfs.encode({"id": n - 2, "name": f"{n:03d}", "label": n % 3}) for n in range(30)]


@pytest.fixture(autouse=True)
def shards(in_empty_folder):  # noqa: F811
    write("d/a", RECORDS[:20]), write("d/b.gz", RECORDS[20:])


def test_get_by_key(tmp_path):
    for indexed in (False, True):
        assert ("key          id" in run("info d").output) == indexed
        assert run("get d --key id 25 -2").stdout_bytes == RECORDS[27] + RECORDS[0]
        run("index d --key id")
    assert json.loads(run("get d --json --key name 007").output)["record"] == 7
    assert piped("get - --key label 1", (tmp_path / "d/a").read_bytes()) == RECORDS[19]
    assert "no record has '99' as its 'id'" in run("get d --key id 1 99", code=1).output
    assert "no record has this feature" in run("get d --key idd 1", code=1).output
    assert "--key id 7" in run("get d --key 7", code=2).output
    assert "not a valid integer" in run("get d seven", code=2).output


def test_pack_indexes_names_where_an_index_has_a_place(tmp_path):
    (
        run("pack d one"),
        run("pack d set/{shard} --max-records 1"),
        run("pack d raw --raw"),
        run("pack d bare --index none"),
    )
    assert [tfrfs.info(name)[0].key for name in ("one", "set", "raw", "bare")] == ["filename", "filename", None, None]
    assert run("get one --key filename a").stdout_bytes == piped("get - --key filename a", piped("pack d -"))


def test_append_and_convert_take_a_key():
    run("append d/a new --key id"), run("convert d all --key name"), run("convert all again.gz")
    assert [tfrfs.info(name)[0].key for name in ("new", "all", "again.gz")] == ["id", "name", "name"]


def test_where(tmp_path):
    where = "--where", "label = 1 and id > 10"
    fitting = RECORDS[13::3]
    assert run("count d", *where).output == "6\n"
    assert [shard["records"] for shard in json.loads(run("count d --json", *where).output)["shards"]] == [3, 3]
    assert piped("count - --where label=1", (tmp_path / "d/a").read_bytes()) == b"7\n"
    assert [json.loads(line)["id"] for line in run("cat d", *where).output.splitlines()] == [
        [n] for n in range(11, 28, 3)
    ]
    assert run("cat d --text", *where).output.startswith("record 13,")
    run("convert d some.gz", *where), run("convert d all.parquet"), run("convert all.parquet back", *where)
    assert list(tfrfs.read("some.gz")) == list(tfrfs.read("back")) == fitting
    run("convert d some.parquet --scalars", *where), run("convert d none.parquet --where id>99")
    assert pq.read_table("some.parquet")["id"].to_pylist() == list(range(11, 28, 3))
    assert pq.read_table("none.parquet").shape == (0, 3)
    assert "would remove 6" in run("remove d -n", *where).output and "removed 6" in run("remove d", *where).output
    assert list(tfrfs.read("d")) == [record for record in RECORDS if record not in fitting]


@pytest.mark.parametrize("condition", ["lable is null", "", "id", "id = 1 or name = 1"])
def test_a_wrong_condition_changes_nothing(condition, tmp_path):
    for command in ("remove d", "convert d out", "count d"):
        run(command, "--where", condition, code=1)
    run("remove d", code=2), run("remove d 1 --where id=1", code=2)
    assert list(tfrfs.read("d")) == RECORDS and not (tmp_path / "out").exists()


def test_keys_and_splits_need_no_extra():
    code = """
import sys; sys.modules.update(pyarrow=None, numba=None, sqlglot=None)
import tfrfs
reader = tfrfs.Reader("d")
print(reader.by("id").positions(5), len(reader.split([0.5, 0.5], stratify="label")[0]), len(reader.where(bool)))
reader.where("id = 1")
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "[7] 15 30\n" and "tfrfs[arrow]" in result.stderr
