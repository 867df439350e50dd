import codecs
import json

import pytest

from tpullm.base.files import read_json
from tpullm.errors import CheckpointError

CONFIG = {"name": "café 日本", "sizes": [1, 2]}
TEXT = json.dumps(CONFIG, indent=2, ensure_ascii=False).replace("\n", "\r\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_json_as_windows_saves_it(tmp_path, encoding, mark):
    (tmp_path / "config.json").write_bytes((mark + TEXT).encode(encoding))
    assert read_json(tmp_path / "config.json") == CONFIG


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{\r\n"a": 1\r\n"b": 2}', "line 3, column 1"),
        (codecs.BOM_UTF8 + b'{\n\n"caf\xe9": 1}', "line 3: byte 0xe9.*UTF-8"),
        (b" \n", "empty"),
        (b"[1]", "list, not a JSON object"),
        pytest.param(b"[" * 100_000, "JSON", id="deep"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
    ],
)
def test_damage_is_named(tmp_path, data, message):
    (tmp_path / "config.json").write_bytes(data)
    with pytest.raises(CheckpointError, match=f"config.json.*{message}"):
        read_json(tmp_path / "config.json")


def test_paths_that_are_not_files(tmp_path):
    (tmp_path / "link").symlink_to("gone")
    for name, message in [("gone", "is missing"), ("link", "link to a file"), (".", "cannot be read")]:
        with pytest.raises(CheckpointError, match=message):
            read_json(tmp_path / name)
