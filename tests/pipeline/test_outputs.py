"""Writing lines to the output directory."""

from contextlib import closing
from pathlib import Path

import pytest

from barreleye.pipeline.outputs import Outputs


def test_a_full_disk_leaves_whole_lines(tmp_path):
    resource = pytest.importorskip("resource")
    limits, name, line = resource.getrlimit(resource.RLIMIT_FSIZE), Path("a.jsonl"), "x" * 59 + "\n"
    with closing(Outputs(tmp_path)) as outputs:
        outputs.write_line(name, line)
        with pytest.raises(OSError, match=r"a\.jsonl"):
            try:
                resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
                outputs.write_line(name, line)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (tmp_path / name).read_text() == line
        outputs.write_line(name, line)
    assert (tmp_path / name).read_text() == 2 * line
