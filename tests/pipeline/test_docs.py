"""The manual names all that there is, and nothing else. The service's `test_manual` runs examples on a server."""

import ast
import re
from pathlib import Path

import pytest
import typer
import yaml

from docs import reference
from onecard.client.cli import app
from onecard.pipeline import spec
from onecard.pipeline.data.dataset import read_rows
from onecard.pipeline.data.rows import Conversation, Pair, Prompt, Text
from onecard.pipeline.inputs import DataFile
from onecard.pipeline.stages.kinds import ALGORITHMS
from onecard.server.app import create_app
from onecard.server.context import Service
from onecard.store.home import Home
from onecard.store.store import Store
from tests.manual import FENCE, PAGES, ROOT, blocks, commands
from tests.workbench import dpo

COMMANDS = typer.main.get_command(app).commands


def options_of(command):
    return {option: one for one in command.params for option in one.opts if option.startswith("--")}


def test_every_route_and_parameter_is_in_the_manual(tmp_path):
    page = PAGES["docs/api.md"]
    paths = create_app(Service(Store.prepare(Home(tmp_path / "home")), [])).openapi()["paths"]
    routes = {
        f"{method.upper()} {re.sub(r'{(?:[a-z]+_)?([a-z]+)}', lambda name: name[1].upper(), path)}": operation
        for path, methods in paths.items()
        for method, operation in methods.items()
    }
    assert set(re.findall(r"`((?:GET|POST|PUT|PATCH|DELETE) /[^`?]*)`", page)) == set(routes)
    asked = {one["name"] for each in routes.values() for one in each.get("parameters", []) if one["in"] == "query"}
    assert [name for name in asked if not re.search(f"`{name}[`=]", page)] == []


def test_every_command_and_option_is_in_the_manual():
    rows = dict(re.findall(r"(?m)^\| `onecard ([\w-]+)([^`]*)`", PAGES["docs/cli.md"]))
    rows["serve"] += " ".join(re.findall(r"(?m)^\| `(--[^`]*)`", PAGES["docs/serving.md"]))
    documented = {name: set(re.findall(r"--[\w-]+", row)) for name, row in rows.items()}
    assert documented == {name: options_of(command).keys() - {"--json"} for name, command in COMMANDS.items()}


def test_the_job_reference_is_what_the_schema_gives():
    page = PAGES["docs/jobs.md"]
    assert page == reference.with_tables(page), "Run: python -m docs.reference"
    tabled = {"Lora", *(name for _, names in reference.TABLE.findall(page) for name in names.split())}
    classes = (each for each in vars(spec).values() if isinstance(each, type) and issubclass(each, spec.Settings))
    assert {each.__name__ for each in classes if reference.declared(each)} == tabled


def test_every_variable_that_users_set_is_in_the_manual():
    source = "".join(file.read_text() for file in ROOT.glob("client/**/*.py"))
    assert [name for name in set(re.findall(r"ONECARD_\w+", source)) if name not in PAGES["docs/cli.md"]] == []


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"]({page})" not in PAGES["README.md"]] == ["README.md"]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    def leads_somewhere(path, anchor):
        if not (target := ((ROOT / page).parent / (path or Path(page).name))).exists():
            return False
        headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", target.read_text())) if anchor else []
        return not anchor or anchor in (re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings)

    links = re.findall(r'(?:\]\(|src=")(?!https?:)([^)"#]*)#?([^)"]*)', FENCE.sub("", PAGES[page]))
    assert [link for link in links if not leads_somewhere(*link)] == []


@pytest.mark.parametrize("page", PAGES)
def test_commands_jobs_and_code_are_well_formed(page):
    mentioned = [words.split() for words in re.findall(r"`onecard ([a-z][^`]*)`", PAGES[page])]
    for name, *words in commands(page) + mentioned:
        assert {word for word in words if word.startswith("--")} <= options_of(COMMANDS[name]).keys(), name
    for text in blocks(page, "yaml"):
        match yaml.safe_load(text):
            case {"model": _} as job:
                spec.parse_job({"stages": [{"kind": "sft", "data": "rows"}]} | job)
            case [{"kind": _}, *_] as stages:
                spec.parse_job({"model": "any", "stages": [{"kind": "reward", "data": "rows"}, *stages]})
            case {"reward": _} as fields:
                spec.Ppo(data="rows", **fields)
    for text in blocks(page, "python"):
        ast.parse(text)


def test_the_example_rows_are_read_as_the_manual_says(tmp_path):
    (file := tmp_path / "rows.jsonl").write_text(blocks("docs/data.md", "json")[0])
    rows = {
        kind: list(read_rows(DataFile(path=file, name=file.name), kind)) for kind in ("prompts", "sft", "preference")
    }
    found = rows["prompts"][0], rows["sft"][1], rows["preference"][2], rows["sft"][3]
    assert list(map(type, found)) == [Prompt, Conversation, Pair, Text]


def test_the_stage_that_contributors_are_shown_learns(job, monkeypatch):
    """It takes DPO's place, as the schema cannot grow while it is in use."""
    settings, algorithm, test = blocks("CONTRIBUTING.md", "python")
    exec(settings, names := dict(vars(spec)))
    monkeypatch.setattr(spec, "Simpo", names["Simpo"], raising=False)
    exec(algorithm + test, names)

    def build(context, stage, prepared):
        return names["SimpoStage"](
            context, spec.Simpo(**stage.model_dump(include=spec.Training.model_fields.keys() - {"kind"})), prepared
        )

    monkeypatch.setitem(ALGORITHMS, "dpo", build)
    names["dpo"] = lambda kind, **given: dpo(**given)
    names["test_simpo_learns_the_preference_and_is_merged"](job)
