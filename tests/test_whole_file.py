import os
from types import SimpleNamespace

import pytest

from shapquad import files
from shapquad.files import whole_file


def test_the_file_appears_only_at_the_end(tmp_path):
    path = tmp_path / "out.csv"
    with whole_file(path) as draft:
        draft.write_text("new")
        assert draft.suffix == ".csv"
        assert not path.exists()
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("out.csv", "new")]


def test_an_interruption_keeps_the_old_file(tmp_path):
    def write_half():
        with whole_file(tmp_path / "out") as draft:
            draft.write_text("half")
            raise KeyboardInterrupt

    (tmp_path / "out").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_replaced_file_keeps_its_mode_and_links(tmp_path):
    (tmp_path / "real").touch(mode=0o600)
    (tmp_path / "link").symlink_to(tmp_path / "real")
    with whole_file(tmp_path / "link") as draft:
        draft.write_text("new")
    assert (tmp_path / "real").read_text() == "new"
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("exists", [False, True])
def test_only_an_existing_files_draft_is_private(tmp_path, monkeypatch, exists):
    """On Windows, a folder of mode 0o700 is the only kind that inherits no rights."""
    modes, make_folder = [], os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda p, mode: (modes.append(mode), make_folder(p, mode)))
    (tmp_path / "plain").touch()
    if exists:
        (tmp_path / "out").touch()
    with whole_file(tmp_path / "out") as draft:
        draft.write_text("new")
    assert [mode == 0o700 for mode in modes] == [exists]
    assert (tmp_path / "out").stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize("is_locked", [False, True])
def test_windows_is_asked_to_keep_a_replaced_files_rights(tmp_path, monkeypatch, is_locked):
    def replace_file(replaced, replacement, backup, flags, exclude, reserved):
        return not is_locked and os.replace(replacement, replaced) is None

    def write():
        with whole_file(tmp_path / "out") as draft:
            draft.write_text("new")

    windows = SimpleNamespace(
        WinDLL=lambda name, use_last_error: SimpleNamespace(ReplaceFileW=replace_file),
        WinError=PermissionError,
        get_last_error=lambda: 32,
    )
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(files, "ctypes", windows)
    (tmp_path / "out").write_text("old")
    if is_locked:
        with pytest.raises(PermissionError, match="32"):
            write()
    else:
        write()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old" if is_locked else "new"]


@pytest.mark.parametrize(("name", "message"), [(".", "not a regular"), ("a/b", "does not exist")])
def test_bad_paths_are_refused_before_the_work(tmp_path, name, message):
    with pytest.raises(ValueError, match=message), whole_file(tmp_path / name):
        pytest.fail("The work began.")


def test_a_read_only_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("os.access", lambda path, mode: False)  # root could write anywhere
    with pytest.raises(ValueError, match=r"out\.csv.*read-only"), whole_file(tmp_path / "out.csv"):
        pytest.fail("The work began.")
