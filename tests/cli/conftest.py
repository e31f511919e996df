import pytest

from shapquad.cli import run


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def refusal(capsys):
    """Runs a command that must fail with one line, and returns that line."""

    def refuse(*arguments):
        capsys.readouterr()
        assert run(arguments) != 0
        [line] = capsys.readouterr().err.splitlines()
        assert line.startswith("shapquad: error: ")
        return line

    return refuse
