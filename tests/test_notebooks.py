"""Every notebook runs, and draws what it was stored with."""

import nbformat
import pytest
from nbclient import NotebookClient

from tests.conftest import ROOT


def plots(notebook):
    return sum("image/png" in out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", []))


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path):
    notebook = nbformat.read(path, as_version=4)
    stored = plots(notebook)
    assert plots(NotebookClient(notebook, timeout=600).execute()) == stored > 0
