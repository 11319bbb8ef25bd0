import os
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks import run


def test_each_line_of_figures_yaml_names_an_existing_script_or_module(tmp_path):
    placeholders = run.build_placeholders(tmp_path, tmp_path)
    for line in (line for lines in run.SECTIONS.values() for line in lines):
        _, target, *arguments = run.build_command(line, placeholders)
        if target == "-m":
            assert find_spec(arguments[0]), line
        else:
            assert Path(target).is_file() or Path(target).is_relative_to(tmp_path), line


def test_the_short_group_needs_no_long_section():
    assert set(run.select_sections(["short"])) == set(run.GROUPS["short"])
    assert run.select_sections(["papers"]) == ["warped", "adapt", "papers"]


def test_a_failed_section_keeps_its_output_and_the_next_one_runs(tmp_path, monkeypatch):
    sections = {"first": ["json.tool missing.json"], "second": ["calendar 2000 1"]}
    monkeypatch.setattr(run, "SECTIONS", sections)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with pytest.raises(SystemExit, match=r"first/failure\.txt"):
        run.main(tmp_path, tmp_path, *sections)
    assert "No such file" in (tmp_path / "first/failure.txt").read_text()
    assert not (tmp_path / "first/result.txt").exists()
    assert "January 2000" in (tmp_path / "second/result.txt").read_text()
