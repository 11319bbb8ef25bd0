import json

import pytest
from support import make_bright_box_frame

from barreleye.media.images import write_image


@pytest.fixture
def write_files(tmp_path):
    """A function that writes `files` (text, bytes or JSON) and 160x120 `images` to `tmp_path`."""

    def write_fixture_files(files, images=("images/a.jpg",)):
        for image_path in images:
            write_image(tmp_path / image_path, make_bright_box_frame())
        for name, content in files.items():
            content = content if isinstance(content, str | bytes) else json.dumps(content)
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path

    return write_fixture_files
