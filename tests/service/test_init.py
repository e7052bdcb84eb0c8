"""`onecard init`: the job that it writes for each mix of data."""

import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from onecard.client.errors import ClientError
from onecard.client.job_file import HubSplit, Source, load_job
from onecard.client.starter import write_job
from onecard.pipeline.errors import JobError
from onecard.pipeline.spec import Training, parse_job

ROWS = {
    "chats": {"sft": 90, "preference": 2, "prompts": 100},
    "prose": {"sft": 100},
    "pairs": {"sft": 100, "preference": 99, "prompts": 100},
    "bare_pairs": {"preference": 100},
    "asks": {"sft": 1, "prompts": 100},
}


@pytest.fixture
def init(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ROWS:
        (tmp_path / name).touch()
    file = tmp_path / "jobs/job.yaml"
    return lambda *names: (write_job(file, "m", names, lambda source: ROWS[source.path.name]), file)


def parsed(file):
    return parse_job(load_job(file, lambda source: source.path.name))


@pytest.mark.parametrize(
    ("files", "stages"),
    [
        ("asks pairs chats", "sft:chats reward:pairs ppo:asks evaluate: merge:"),
        ("pairs", "dpo:pairs evaluate: merge:"),
        ("chats prose chats", "sft:chats,prose merge:"),
        ("chats", "sft:chats evaluate: merge:"),
        ("bare_pairs", "dpo:bare_pairs merge:"),
    ],
)
def test_the_stages_follow_from_what_the_files_hold(init, files, stages):
    draft, file = init(*files.split())
    assert draft.ready
    assert [f"{one.kind}:{','.join(getattr(one, 'data', []))}" for one in parsed(file).stages] == stages.split()


def test_prompts_with_no_pairs_leave_the_reward_to_be_chosen(init):
    draft, file = init("asks")
    assert "no reward yet" in draft.summary(file)
    with pytest.raises(JobError, match="has no reward"):
        parsed(file)
    file.write_text(draft.text.replace("# reward: {function", "reward: {function"))
    assert parsed(file).stages[0].reward[0].function == "numeric"


@pytest.mark.parametrize("files", ["chats pairs asks", "pairs"])
def test_every_setting_in_a_comment_is_the_default(init, files):
    def settled(job):
        return [job.model_dump(exclude={"stages"})] + [
            one.model_dump()
            | {"steps": one.steps or (32 if one.kind == "ppo" else None), "epochs": one.epochs or 1}
            | {"max_length": one.max_length or 1024, "learning_rate": one.peak_rate}
            for one in job.stages
            if isinstance(one, Training)
        ]

    draft, file = init(*files.split())
    plain = parsed(file)
    file.write_text(re.sub(r"(?m)^( *)# (\w+: )", r"\1\2", draft.text))
    assert parsed(file) != plain
    assert settled(parsed(file)) == settled(plain)


def test_a_job_file_is_never_overwritten(init):
    draft, file = init("chats")
    with pytest.raises(ClientError, match="never overwritten"):
        init("pairs")
    assert file.read_text() == draft.text


@given(st.text("a1e:#,[]{}'\"*&!|>%@`~-?. \n\\é", min_size=1, max_size=8).filter(lambda name: name.strip(".")))
@example("no")
@example("a\n- kind: merge")
def test_any_name_reads_back_as_it_is(tmp_path_factory, name):
    (data := tmp_path_factory.mktemp("names") / name).touch()
    write_job(data.with_name("job.yaml"), name, [str(data)], lambda _: {"sft": 1})
    job = load_job(data.with_name("job.yaml"), lambda source: source.path)
    assert (job["model"], job["stages"][0]["data"]) == (name, [data])


def test_columns_hub_splits_and_ids_are_given_as_in_a_job_file(init, tmp_path):
    entries = "{file: chats, columns: {prompt: ask}}", "{hub: org/name, split: test}", "ds-0f"
    write_job(tmp_path / "job.yaml", "m", entries, lambda _: {"sft": 1})
    assert load_job(tmp_path / "job.yaml", lambda source: source)["stages"][0]["data"] == [
        Source(tmp_path / "chats", (("prompt", "ask"),)),
        HubSplit((("hub", "org/name"), ("split", "test"))),
        "ds-0f",
    ]
