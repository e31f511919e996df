import pytest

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


@pytest.mark.parametrize(("name", "message"), [(".", "not a regular"), ("a/b", "does not exist")])
def test_bad_paths_are_refused_before_the_work(tmp_path, name, message):
    with pytest.raises(ValueError, match=message), whole_file(tmp_path / name):
        pytest.fail("The work began.")


def test_a_read_only_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("os.access", lambda path, mode: False)  # root could write anywhere
    with pytest.raises(ValueError, match=r"out\.csv.*read-only"), whole_file(tmp_path / "out.csv"):
        pytest.fail("The work began.")
