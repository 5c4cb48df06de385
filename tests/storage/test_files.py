import errno

import pytest

from ismt.errors import explain
from ismt.storage.files import replacing, write_text


def test_a_failed_write_leaves_the_old_file_and_names_it(tmp_path):
    write_text(tmp_path / "file", "old")
    with pytest.raises(OSError) as caught, replacing(tmp_path / "file") as temporary:
        temporary.write_text("ne")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
    assert explain(caught.value).startswith(f"The disk is full or failing (No space left on device: {tmp_path}/file)")


def test_another_failure_is_not_blamed_on_the_disk(tmp_path):
    with pytest.raises(OSError) as caught:
        write_text(tmp_path / "disk/file", "text")
    assert explain(caught.value) == f"No such file or directory: {tmp_path}/disk/file"
