"""Tests for the Python examples, shell commands and links in README.md and docs/."""

import re
import shlex
import shutil

import pytest
from PIL import Image

import afa_d2
from afa_d2.api import training
from afa_d2.cli import parse_arguments
from afa_d2.engine import config_loading
from afa_d2.engine.plan import make_plan

from .helpers import ROOT, TINY

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The first group is the relative path and the second is the anchor. URLs do not match.
LINK_PATTERN = re.compile(r"\]\(([^)#:]*)(?:#([^)]*))?\)")


def extract_code_blocks(page, language):
    pattern = rf"^```{language}\n(.*?)^```"
    return re.findall(pattern, page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def extract_anchors(page):
    """Return the anchors that GitHub generates for the headings of ``page``."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8").lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


PYTHON_PAGES = [page for page in PAGES if extract_code_blocks(page, "python")]


@pytest.mark.slow
@pytest.mark.parametrize("page", PYTHON_PAGES, ids=lambda page: page.name)
def test_python_examples_run(page, shapes_dataset, converged_run_directory, tmp_path, monkeypatch):
    original_load_config = config_loading.load_config

    def make_tiny_plan(config_file, opts, minutes, **kwargs):
        return make_plan(config_file, [*opts, *TINY], minutes, **kwargs)

    def load_tiny_config(path, opts, add_keys):
        return original_load_config(path, [*TINY, *opts, "SOLVER.MAX_ITER", 2], add_keys)

    monkeypatch.setattr(config_loading, "load_config", load_tiny_config)
    monkeypatch.setattr(training, "make_plan", make_tiny_plan)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(shapes_dataset, "my_data")
    shutil.copytree(converged_run_directory, "my_run")
    Image.open(shapes_dataset / "val/images/000.png").save("street.jpg")
    code = "\n".join(extract_code_blocks(page, "python"))
    if "onnxruntime" in code:
        afa_d2.export("my_run/model_best.pth", "model.onnx")
    exec(compile(code, page.name, "exec"), {})


def test_documented_commands_parse_and_cover_all_subcommands():
    script = "".join(block for page in PAGES for block in extract_code_blocks(page, "sh"))
    script = script.replace("\\\n", " ")
    script = script.replace("[--train]", "--train")
    subcommands = set()
    for command_line in re.findall(r"^afa-d2 ([a-z].*)", script, re.MULTILINE):
        arguments = parse_arguments(shlex.split(command_line, comments=True))
        subcommands.add(arguments.command)
    assert len(subcommands) == 9


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for relative_path, anchor in LINK_PATTERN.findall(page.read_text(encoding="utf-8")):
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), relative_path
        if anchor:
            assert anchor in extract_anchors(target)
