import errno
import os
import stat

import pytest

from offramp import OfframpError
from offramp.atomic import replacing_file, replacing_folder, write_file

FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "a temporary name")


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_a_full_disk_is_named_and_keeps_the_earlier_file(tmp_path):
    write_file(tmp_path / "a.txt", "früher")
    said = r"cannot write the trace to .*a\.txt: No space left on device; free"
    with pytest.raises(OfframpError, match=said), replacing_file(tmp_path / "a.txt", "the trace") as new:
        new.write_text("half")
        raise FULL
    assert contents(tmp_path) == {"a.txt": "früher"}


def test_a_file_keeps_its_mode_and_its_links(tmp_path):
    (tmp_path / "a").touch(0o640)
    (tmp_path / "link").symlink_to("a")
    write_file(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink() and contents(tmp_path) == {"a": "new", "link": "new"}
    assert stat.S_IMODE((tmp_path / "a").stat().st_mode) == 0o640


def test_a_pipe_is_written_to_directly(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_file(tmp_path / "pipe", "text")
        assert reader.read() == b"text" and (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize("path, cause", [(".", "Is a directory"), ("missing/a", "No such file")])
def test_a_path_that_cannot_be_a_file_is_refused(tmp_path, path, cause):
    with pytest.raises(OfframpError, match=cause):
        write_file(tmp_path / path, "")


@pytest.mark.parametrize("others", [{}, {"notes.txt": "mine"}])
def test_a_folder_loses_its_stale_entries_and_keeps_the_users(tmp_path, others):
    for name, text in ({"0.npy": "old", "1.npy": "old"} | others).items():
        (tmp_path / name).write_text(text)
    with pytest.raises(OfframpError, match="No space"), replacing_folder(tmp_path, ours=["*.npy"]) as new:
        (new / "0.npy").write_text("half")
        raise FULL
    assert contents(tmp_path) == {"0.npy": "old", "1.npy": "old"} | others
    with replacing_folder(tmp_path, ours=["*.npy"]) as new:
        (new / "0.npy").write_text("new")
    assert contents(tmp_path) == {"0.npy": "new"} | others


def test_a_file_never_replaces_a_folder(tmp_path):
    (tmp_path / "a" / "thesis").mkdir(parents=True)
    with pytest.raises(OfframpError, match="is a folder"), replacing_folder(tmp_path) as new:
        (new / "a").touch()
    assert (tmp_path / "a" / "thesis").is_dir()
