"""The examples run, and so does every Python block of the README and the docs."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    """The blocks of a page share their variables, and check themselves with `assert`."""
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    runpy.run_path(str(script))


def test_kalman_filter(capsys):
    runpy.run_path(str(ROOT / "examples" / "kalman_filter.py"), run_name="__main__")
    assert "speed-up" in capsys.readouterr().out


def test_ensemble_fit(capsys):
    runpy.run_path(str(ROOT / "examples" / "ensemble_fit.py"), run_name="__main__")
    assert "largest error" in capsys.readouterr().out
