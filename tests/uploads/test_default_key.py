"""`filename` is the key only where no other is indexed."""

import pytest

import tfrfs
from tfrfs.dataset.destinations import open_writer
from tfrfs.uploads import FileStream
from tfrfs.uploads.ingesting import store_files


@pytest.mark.parametrize("is_dataset", [False, True])
@pytest.mark.parametrize(
    ("before", "options", "after"), [("id", {}, "id"), (None, {}, "filename"), ("id", {"key": "data"}, "data")]
)
def test_an_upload_keeps_the_key_of_what_it_is_appended_to(tmp_path, is_dataset, before, options, after):
    dst = tfrfs.Dataset(tmp_path) if is_dataset else tmp_path / "a"
    with open_writer(dst, "a", "a", key=before) as writer:
        writer.write(tfrfs.encode({"id": 7}))
    store_files(lambda: iter([FileStream(iter([b"x"]), "x.txt", "")]), dst, None, {"mode": "a", **options}, OSError)
    assert tfrfs.info(dst)[-1].key == after
    assert not is_dataset or dst.metadata["tfrfs.key"] == after
    assert "x.txt" in tfrfs.Reader(dst).by("filename") and 7 in tfrfs.Reader(dst).by("id")
