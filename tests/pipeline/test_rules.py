import os
import subprocess
import sys
from textwrap import dedent

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onecard.pipeline.data.rows import Message, Prompt
from onecard.pipeline.errors import JobError
from onecard.pipeline.rules import builtin
from onecard.pipeline.rules.calling import Attempt, Caller, TrainerState
from onecard.pipeline.rules.catalogue import list_offers
from onecard.pipeline.rules.running import RunningRule, try_rule
from onecard.pipeline.spec import Rule
from tests.service.harness import is_gone, wait_for


def prompt(text="Well?", conversational=False, **columns):
    return Prompt((Message("user", text),), columns, conversational)


def attempts(*replies, **columns):
    return [Attempt(prompt(f"Row {row}", **columns), reply, list(reply.encode())) for row, reply in enumerate(replies)]


def scores(function, rows, **args):
    return Caller(function, args)(rows, TrainerState())


def install(folder, **modules):
    for name, source in modules.items():
        file = folder / f"{name}.py"
        file.parent.mkdir(exist_ok=True)
        file.write_text(dedent(source))
    return folder


@pytest.mark.parametrize(
    ("cell", "right", "wrong"),
    [
        ("3 + 4 = <<3+4=7>>7\n#### 1,234", ["1234", "It is $1,234.", r"\boxed{1{,}234} in 2 steps"], ["7", "1, 234"]),
        (18, ["$18.", "18.00", "20-2 = 18", "9-18", "#### 18\nAsk me 3 more"], ["-18", "18 or 19", "1.8", ""]),
        ("-5", ["-5", "a loss: -$5", "x = \N{MINUS SIGN}5", r"\boxed{-\$5}"], ["5", "10-5", "(3)-5"]),
        (0.75, [".75", "3/4", r"\boxed{\frac{3}{4}}", "7.5e-1"], ["75", "3/0", "9" * 5000]),
        ("0", ["0", "So...0"], ["none"]),
        (10**20 + 1, [str(10**20 + 1)], [str(10**20)]),
    ],
)
def test_numeric_reads_the_final_number(cell, right, wrong):
    assert scores(builtin.numeric, attempts(*right, *wrong, ANSWER=cell)) == [1] * len(right) + [0] * len(wrong)


@given(st.integers(-(10**9), 10**9), st.sampled_from(["{}", "{:,}", "{:,.2f}"]), st.sampled_from(["", ".", " eggs"]))
def test_numeric_reads_any_spelling_of_a_number(number, spelling, tail):
    replies = [f"Step 1 gives {spelling.format(each)}{tail}" for each in (number, number + 1)]
    assert scores(builtin.numeric, attempts(*replies, answer=f"#### {number}")) == [1, 0]


@pytest.mark.parametrize("cell", [[0, 3, 6], ["0", "3"], "0,3,6", "0, 3", "[0, 3, 6]", "['0', '3']", 3, "3"])
def test_choice_tells_legal_from_illegal_from_unreadable(cell):
    rows = attempts(" 3\n", "3 then 4", "4", "36", "three", "", Legal=cell)
    args = {"column": "LEGAL", "pattern": r"^\d+", "right": 3, "wrong": -3, "unreadable": -9}
    assert scores(builtin.choice, rows, **args) == [3, 3, -3, -3, -9, -9]


@pytest.mark.parametrize("conversational", [False, True])
@pytest.mark.parametrize(
    ("name", "args", "cell", "expected"),
    [
        ("numeric", {"tolerance": 0.1, "unreadable": -1}, "3.1", {"3.2": 1, "3.21": 0, "pi": -1}),
        ("numeric", {"pattern": "<a>(.*)</a>"}, 4, {"<a>4</a> 5": 1, "4": 0}),
        ("exact", {}, "Paris", {" Paris\n": 1, r"So \boxed{Paris}.": 1, "paris": 0, "Paris, Texas": 0}),
        ("exact", {"ignore_case": True, "pattern": r"is (\w+)"}, ["NYC", 7], {"It is nyc.": 1, "is 7": 1, "NYC": 0}),
        ("choice", {"column": "answer", "separator": " "}, "1,1 2,0", {"2,0": 1, "2": 0}),
        ("regex", {"pattern": r"(?i)^yes\b", "wrong": -1}, 0, {" Yes, do.": 1, "Oh yes": -1}),
        ("json", {}, 0, {"[1]": 1, "{'a': 1}": 0, "NaN": 0, "": 0, "[" * 5000: 0}),
        ("json", {"keys": ["a"]}, 0, {'{"a": null}': 1, '{"b": 1}': 0, '["a"]': 0}),
        ("length", {"min": 2, "max": 3, "penalty": 1}, 0, {"": -2, "ab": 0, "abc": 0, "abé": -1}),
        ("length", {"max": 1, "unit": "words", "penalty": 2}, 0, {"abc": 0, "a b c": -4}),
    ],
)
def test_built_in_arguments_take_effect(name, args, cell, expected, conversational):
    rows = attempts(*expected, conversational=conversational, answer=cell, pattern="only a column", right="this too")
    assert scores(getattr(builtin, name), rows, **args) == list(expected.values())


def test_a_function_gets_what_trl_gives():
    seen = {}

    async def spy(completions, Level, scale=1, **others):
        seen.update(others, completions=completions, Level=Level)
        others["log_metric"]("name", 1.0), others["log_extra"]("name", [1, 2])
        return [scale, None]

    rows = [Attempt(prompt("A", LEVEL=1, Meta={"x": [2]}), "a", [5]), Attempt(prompt("B", True, level=2), "b", [6, 7])]
    assert Caller(spy, {"scale": 3})(rows, TrainerState(global_step=9)) == [3, 0]
    assert seen["prompts"] == ["A", [{"role": "user", "content": "B"}]]
    assert seen["completions"] == ["a", [{"role": "assistant", "content": "b"}]]
    assert (seen["completion_ids"], seen["trainer_state"].global_step) == ([[5], [6, 7]], 9)
    assert (seen["Level"], seen["Meta"], seen["meta"]) == ([1, 2], [{"x": [2]}, None], [{"x": [2]}, None])


def test_arrays_and_tensors_are_scores():
    import numpy as np
    import torch

    column = torch.tensor([[1.0], [0.0]], requires_grad=True)
    for result in (np.array([1, 0]), column, list(column.detach()[:, 0]), [np.True_, np.float32(0)], iter([1, 0])):
        assert scores(lambda completions, result=result: result, attempts("a", "b")) == [1, 0]


def test_trls_own_functions_work_unchanged(tmp_path):
    source = """
        from trl.rewards import get_soft_overlong_punishment, think_format_reward
        __all__ = ["get_soft_overlong_punishment", "think_format_reward"]
    """
    with RunningRule(Rule(function="think_format_reward"), install(tmp_path, theirs=source)) as rule:
        assert rule.score(attempts("<think>Hm.</think>Yes.", "Yes.", conversational=True)) == [1, 0]
    from trl.rewards import get_soft_overlong_punishment

    rows = attempts("a", "abc", "abcde")
    assert scores(get_soft_overlong_punishment, rows, max_completion_len=4, soft_punish_cache=2) == [0, -0.5, -1]


FAULTY = """
    import os, pathlib, time
    if (hung := pathlib.Path(__file__).with_name("hung")).exists():
        hung.unlink(), time.sleep(1.1)  # An import that takes longer than a call may.
    def judge(completions, **_):
        if "raise" in completions: raise KeyError("board")
        if "exit" in completions: exit(3)
        if "crash" in completions: os._exit(7)
        if "hang" in completions: hung.touch(), time.sleep(600)
        if "together" in completions: return [1]
        values = {"nan": float("nan"), "inf": float("inf"), "huge": 1e300, "text": "1"}
        return [values.get(reply, 1) for reply in completions if reply != "drop"]
"""


def test_a_fault_names_the_function_and_the_row(tmp_path):
    faults = {
        "raise": "raised KeyError: 'board'",
        "exit": "raised SystemExit",
        "crash": "crashed with status 7",
        "hang": "within the limit of 1 s",
        "nan": "returned nan",
        "inf": "returned inf",
        "huge": "returned 1e",
        "text": "returned '1'",
        "drop": "returned 0 values",
    }
    with RunningRule(Rule(function="faulty.judge"), install(tmp_path, faulty=FAULTY), seconds=1) as rule:
        for reply, cause in faults.items():
            with pytest.raises(JobError, match=f"'faulty.judge' failed.*{cause}.*'Row 1', the reply '{reply}'"):
                rule.score(attempts("fine", reply, "fine"))
        with pytest.raises(JobError, match=r"batch of 2 rows.*returned 1 values"):
            rule.score(attempts("fine", "together"))
        assert rule.score(attempts("fine")) == [1]


def test_a_catastrophic_pattern_ends_at_the_time_limit():
    rule = Rule(function="regex", args={"pattern": "(a+)+$"})
    with RunningRule(rule, None, seconds=0.3) as running, pytest.raises(JobError, match=r"limit of 0\.3 s.*'Row 0'"):
        running.score(attempts("a" * 60 + "!"))


def test_one_process_serves_every_call_without_a_gpu_and_prints_to_the_log(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    source = """
        import os, subprocess
        def where(completions):
            print("printed"), os.write(1, b"written")
            helper = subprocess.Popen(["sleep", "600"])
            return [os.getpid(), os.getpgrp(), len(os.environ["CUDA_VISIBLE_DEVICES"]), helper.pid]
    """
    with RunningRule(Rule(function="where"), install(tmp_path, probe=source)) as rule:
        first, second = (rule.score(attempts(*"abcd")) for _ in range(2))
        processes = [psutil.Process(int(pid)) for pid in (first[0], first[3], second[3])]
    assert first[:3] == second[:3] == [first[0], os.getpgrp(), 0]
    wait_for(lambda: all(map(is_gone, processes)))
    assert capfd.readouterr() == ("", "printed\nwritten" * 2)


def test_a_stuck_function_dies_with_its_parent(tmp_path):
    source = """
        import os, re
        def stuck(completions):
            print(os.getpid())
            re.search("(a+)+$", "a" * 60 + "!")
    """
    program = f"""
        from onecard.pipeline.rules.running import Attempt, Path, Prompt, Rule, RunningRule
        RunningRule(Rule(function="stuck"), Path({str(tmp_path)!r})).score([Attempt(Prompt((), {{}}, True), "", [])])
    """
    install(tmp_path, slow=source)
    with subprocess.Popen([sys.executable, "-c", dedent(program)], stderr=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stderr.readline()))
        parent.kill()
    try:
        wait_for(lambda: is_gone(child), 20)
    finally:
        if not is_gone(child):
            child.kill()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    modules = {
        "games/__init__": "from .chess import legal",
        "games/chess": "from _rules import POINTS\ndef legal(completions, board, **_): return [POINTS] * len(board)",
        "_rules": "POINTS = 3",
        "broken": "import no_such_library",
        "dies": "import os; os._exit(1)",
        "os": "__all__ = ['system']",
        "style": '''
            from os import system
            from games import legal as borrowed
            def legal(completions): ...
            def _private(completions): ...
            def helper(command, **options): system(command)
            def brief(completions, limit=20, **_):
                """Shorter is better.

                More words."""
        ''',
    }
    return install(tmp_path_factory.mktemp("rewards"), **modules)


def test_only_what_the_admin_offered_is_listed_and_broken_modules_hide_nothing(folder):
    offers = {offer.name: offer for offer in list_offers(folder)}
    usable = {name for name, offer in offers.items() if not offer.error}
    assert usable == {*builtin.__all__, "games.legal", "style.legal", "style.brief"}
    assert "no_such_library" in offers["broken"].error
    assert "crashed" in offers["dies"].error
    assert "Rename" in offers["os"].error
    assert offers["style.brief"].summary == "Shorter is better."
    assert [(each.name, each.default) for each in offers["style.brief"].arguments] == [("limit", 20)]


def test_entry_points_offer_a_function_or_a_module(tmp_path, monkeypatch):
    install(tmp_path, plugin="def score(completions, **_): return [2] * len(completions)")
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[onecard.rewards]\ntwo = plugin:score\nall = plugin\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    for name in ("two", "all.score"):
        with RunningRule(Rule(function=name), None) as rule:
            assert rule.score(attempts("a")) == [2]


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        ("numerik", {}, "no reward function 'numerik'. Did you mean 'numeric'"),
        ("style.system", {"command": "true"}, "no reward function"),
        ("os.system", {"command": "true"}, "Rename"),
        ("legal", {}, "Name one of games.legal, style.legal"),
        ("games.legal", {}, "needs 'board', as a column or in `args`. The data's columns are: Answer"),
        ("style.brief", {"limt": 3}, "no argument 'limt'. Did you mean 'limit'"),
        ("regex", {}, "`pattern`: Missing"),
        ("regex", {"pattern": "("}, "`pattern`: .* valid regular expression"),
        ("choice", {}, "column 'choices' is missing.*the columns Answer"),
        ("numeric", {}, "holds 'many', which is no number.*'Row 1100'"),
    ],
)
def test_a_trial_finds_what_would_stop_the_run(folder, function, args, message):
    prompts = [prompt(f"Row {row}", Answer="many" if row == 1100 else row) for row in range(1200)]
    with pytest.raises(JobError, match=message):
        try_rule(Rule(function=function, args=args), folder, prompts)


def test_a_trial_passes_a_package_that_imports_its_neighbours(folder):
    rule = Rule(function="games.legal")
    try_rule(rule, folder, [prompt(Board="...")])
    with RunningRule(rule, folder) as running:
        assert running.score(attempts("e4", Board="...")) == [3]
