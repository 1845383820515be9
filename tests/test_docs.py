import re
import shlex
from pathlib import Path

import pytest
import typer

from napari_fedcell.cli import app
from napari_fedcell.federation.protocol.plan import FederationPlan, ServerLimits, read_plan
from napari_fedcell.io.generated import write_site
from napari_fedcell.simulation.study import read_study

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
ROOT_COMMAND = typer.main.get_command(app)


@pytest.mark.slow
def test_the_api_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = find_code_blocks("reference/api.md", "python")
    names = {}
    exec(code, names)
    assert names["labels"].max() > 10
    assert len(names["cells"]) > 10


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert not [target for target in targets if not (page.parent / target).exists()]


def test_the_example_study_is_valid(tmp_path):
    (text,) = find_code_blocks("reference/study-files.md", "toml")
    (tmp_path / "study.toml").write_text(text)
    assert read_study(str(tmp_path / "study.toml")).arms[1].partition.labs == 4


def find_code_blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)


def parse_commands(text):
    """The words of each command in a block of code or a table's first column."""
    lines = re.findall(r"^fedcell (.*)", text, re.MULTILINE)
    lines += re.findall(r"`fedcell (.*?)`", "".join(re.findall(r"^\|.*?\|", text, re.MULTILINE)))
    return [shlex.split(re.sub(r"\[--.*?\]", "", line), comments=True) for line in lines if line != "--help"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_command_shown_parses(page):
    for arguments in parse_commands(page.read_text("utf-8")):
        command = ROOT_COMMAND
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        command.make_context(command.name, arguments)


def test_the_reference_has_every_command():
    documented = {
        arguments[0] for arguments in parse_commands((ROOT / "docs/reference/commands.md").read_text("utf-8"))
    }
    assert documented == set(ROOT_COMMAND.commands)


def test_the_commands_of_the_first_tutorials_run(fedcell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ("images", "labelled"):
        write_site(Path(directory), "fluorescence", 1, len(directory), shape=(128, 128), diameter=24)
    (first,) = find_code_blocks("tutorials/first-segmentation.md", "console")
    (second,) = find_code_blocks("tutorials/correct-and-train.md", "console")
    for arguments in parse_commands(first + second):
        result = fedcell(*arguments)
        assert result.returncode == 0, result.stderr
    assert Path("figures/report.html").exists()
    assert '"model": "mine"' in Path("results/run.json").read_text()


def test_the_plan_shown_is_the_default(tmp_path):
    (tmp_path / "plan.toml").write_text(find_code_blocks("reference/plan.md", "toml")[0])
    assert read_plan(tmp_path / "plan.toml") == (FederationPlan(), ServerLimits())
