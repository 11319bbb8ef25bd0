import pkgutil
import re
from pathlib import Path
from unittest.mock import patch

import torch

import barreleye
from barreleye.models.losses import LOSS_TERMS
from barreleye.models.registry import FAMILIES

GUIDE = (Path(__file__).parents[2] / "docs/nn.md").read_text()


def test_the_examples_run_and_the_first_model_learns(garage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("DATA").symlink_to(garage)
    torch.manual_seed(0)
    namespace = {}
    with patch.dict(FAMILIES), patch.dict(LOSS_TERMS):
        for example in re.findall(r"```python\n(.*?)```", GUIDE, re.S):
            exec(example, namespace)
    assert namespace["history"][-1] < 0.5 * namespace["history"][0]
    assert barreleye.load("run").spec.architecture.name == "my-net"


def test_every_name_in_the_equation_tables_exists():
    tables = GUIDE.partition("## Equations")[2]
    names = re.findall(r"`((?:nn|barreleye)\.[\w.]+)", tables)
    assert {name.removeprefix("nn.") for name in names} >= set(barreleye.nn.__all__)
    for name in names:
        assert callable(pkgutil.resolve_name(f"barreleye.{name.removeprefix('barreleye.')}"))
