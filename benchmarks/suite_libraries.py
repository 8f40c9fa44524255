"""Each deflate library at the job that it is kept for, against the best of the other two."""

import io

import deflate
from isal import isal_zlib
from zlib_ng import zlib_ng

import tfrfs
from benchmarks.workloads import MB, MIB, records
from tfrfs.format import deflating
from tfrfs.format.chunks import USUAL_LEVEL


def run(bench):
    with tfrfs.Writer(file := io.BytesIO()) as writer:
        writer.write_many(records("medium", bench.size(30 * MIB)))
    frames, step = file.getvalue(), 20 << 10
    chunks = [frames[start : start + step] for start in range(0, len(frames), step)]
    size = {"amount": len(frames) / MB, "unit": "MB/s", "rounds": 5}

    def each(function, items):
        return lambda: [function(item) for item in items]

    ours = each(lambda chunk: deflating.compress_member(chunk, USUAL_LEVEL), chunks)
    members = ours()
    others = {"zlib-ng": each(lambda chunk: zlib_ng.compress(chunk, USUAL_LEVEL, 31), chunks)}
    shown = {"ISA-L, at its highest level": each(lambda chunk: isal_zlib.compress(chunk, 3, 31), chunks)}
    bench.race("libdeflate: compress a member", ours, others, shown=shown, **size)
    for name, compress in (others | shown).items():
        bench.figure(f"size from {name}", sum(map(len, compress())) / sum(map(len, members)), "of libdeflate's")

    batches = [b"".join(members[start : start + 20]) for start in range(0, len(members) - 20, 20)]
    ours = each(lambda batch: deflating.inflate_members(batch, 20 * step), batches)
    others = {"zlib-ng": each(lambda member: zlib_ng.decompress(member, 31), members)}
    shown = {"libdeflate": each(deflate.gzip_decompress, members)}
    bench.race("ISA-L: inflate many members in one call", ours, others, shown=shown, **size)

    ours = each(lambda member: deflating.inflater("gzip").decompress(member, step // 2), members[:-1])
    others = {
        "ISA-L": each(lambda member: isal_zlib.decompressobj(31).decompress(member, step // 2), members[:-1]),
        "libdeflate, whole": each(deflate.gzip_decompress, members[:-1]),
    }
    bench.race("zlib-ng: inflate half a member", ours, others, **size)
