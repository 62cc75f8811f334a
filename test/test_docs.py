import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, create_sweep
from test_bags import create_bag

from octattention_ros import cli, files
from octattention_ros.cloud import Cloud
from octattention_ros.models.weights import SHIPPED_MODELS, load_weights

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_python_example_passes_its_assertions(code, tmp_path, monkeypatch):
    if 'bags.compress("drive"' in code:
        monkeypatch.chdir(tmp_path)
        create_bag(Path("drive"))
    assert "assert" in code
    exec(code, {})


def extract_commands(page):
    """Return the arguments of each `octattention` line in `page`, without array expansions."""
    blocks = "".join(re.findall(r"```bash\n(.*?)```", page.read_text(), re.DOTALL))
    lines = re.sub(r'\\\n|"\$\{.*?\}"', "", blocks)
    return [
        shlex.split(line, True) for line in re.findall(r"^octattention (.*)", lines, re.MULTILINE)
    ]


def test_every_documented_command_parses():
    command_names = [
        cli.parse_arguments(arguments).command_name
        for page in PAGES
        for arguments in extract_commands(page)
    ]
    assert {"bench", "train", "train-registration", "attention"} < set(command_names)


@pytest.mark.parametrize(
    ("page", "outputs"),
    [
        ("python-and-cli.md", ["sweep.laz", "small/a/b.ply.oct"]),
        ("bags.md", ["back/metadata.yaml"]),
        ("registration.md", ["overlay.png"]),
    ],
)
def test_documented_commands_run(page, outputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scans/a").mkdir(parents=True)
    for name in ("sweep.pcd", "scans/a/b.ply"):
        files.write_cloud(Path(name), Cloud(create_sweep("velodyne_flat")))
    for name in ("a.pcd", "b.pcd"):
        shutil.copy("sweep.pcd", name)
    np.savetxt("pose.txt", np.eye(4))
    create_bag(Path("drive"))
    for arguments in extract_commands(ROOT / "docs" / page):
        if arguments[0].endswith("-registration") or "--scheduler" in arguments:
            break  # the remaining commands take minutes or need a cluster
        assert cli.main(arguments) == 0
    assert all(Path(name).is_file() for name in outputs)


def list_anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_and_anchors_exist(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        assert (target := page.parent / (name or page.name)).exists()
        assert not anchor or anchor in list_anchors(target)


@pytest.mark.parametrize("model", SHIPPED_MODELS)
def test_model_card_lists_the_shipped_weights_id(model):
    assert load_weights(model).id.hex() in (ROOT / "docs" / "model.md").read_text()
