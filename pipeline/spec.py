"""What a job is: the one schema behind the API, the command line and the docs."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    JsonValue,
    Tag,
    ValidationError,
    model_validator,
)

from onecard.pipeline.errors import JobError

DataKind = Literal["sft", "preference", "prompts"]
Precision = Literal["bf16", "fp16", "fp32"]
Template = Literal["auto", "plain", "chatml", "vicuna", "none"]
Quantization = Literal["nf4", "fp4", "int8", "none"]
Part = Literal["policy", "reward"]

WARMUP_SHARE = 0.03
FULL_RATE_SHARE = 0.1
"""Of an adapter's default learning rate, which would wreck a model whose every weight is trained."""


def _listed(value: object) -> object:
    return [] if value is None else [value] if isinstance(value, str | Mapping) else value


Name = Annotated[str, Field(min_length=1, max_length=1024, pattern=r"^[^\x00-\x1f\x7f]*$")]
Names = Annotated[list[Name], Field(max_length=100), BeforeValidator(_listed, json_schema_input_type=Name | list[Name])]
Token = Annotated[str, Field(min_length=1, max_length=256)]


def _checkpoint(given: object) -> object:
    if isinstance(given, str) and given.isascii() and given.isdigit() and len(given) < 10:
        given = int(given)
    if given not in ("best", "newest") and not (type(given) is int and given > 0):
        raise ValueError("give 'best', 'newest' or the number of a step.")
    return given


Checkpoint = Annotated[Literal["best", "newest"] | int, BeforeValidator(_checkpoint)]


def _suggest(word: str, known: Iterable[str]) -> str:
    names = sorted(known)
    nearest = get_close_matches(word[:100].lower(), names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Use one of: {', '.join(names)}."


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, given: Any) -> Any:
        for name in given if isinstance(given, Mapping) else ():
            if name not in cls.model_fields:
                raise ValueError(f"unknown field {str(name)[:100]!r}. {_suggest(str(name), cls.model_fields)}")
        return given


class Lora(Settings):
    rank: int = Field(16, ge=1, le=512)
    """Rank of every adapter."""
    alpha: int = Field(32, ge=1, le=4096)
    """An adapter's output is scaled by `alpha / rank`."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """On an adapter's inputs, in `sft` and `reward`. PPO always runs without."""
    targets: Names = []
    """The linear maps of each layer to adapt, by the ends of their names, such as `q_proj`. By default all."""


class EarlierJob(Settings):
    job: Name
    """The id of a job that has made one."""
    stage: int | None = Field(None, ge=1)
    """The number of the stage that made it, if that is not the job's last such stage."""
    checkpoint: Checkpoint | None = None
    """`best`, `newest` or a step, in place of the stage's output. The stage need not have ended."""

    def name(self, part: Part) -> str:
        """Its key among a job's models."""
        return ":".join(str(each) for each in (self.job, self.stage, part, self.checkpoint) if each)


class Weighted(Settings):
    weight: float = 1.0
    """Multiplies this reward's scores."""


class Classifier(Weighted):
    model: Name
    """Any sequence classifier, on any backbone, or a reward adapter."""
    label: Name | None = None
    """The label to reward, when the classifier has several. The score is its log-odds."""
    quantization: Literal["auto", Quantization] = "auto"
    """`auto` is `none` under a billion parameters. A larger one takes the job's setting, `auto` by its own size."""


class Rule(Weighted):
    function: Name
    """A built-in rule, or one that an admin has installed."""
    args: dict[str, JsonValue] = {}
    """Its keyword arguments."""


class JobReward(EarlierJob, Weighted):
    pass


class StageReward(Weighted):
    stage: int = Field(ge=1)
    """The number of a `reward` stage of this job, counted from 1."""


REWARD_KEYS = ("model", "function", "job", "stage")


def _reward_key(given: object) -> str | None:
    fields = given if isinstance(given, Mapping) else getattr(given, "__dict__", {})
    return next((key for key in REWARD_KEYS if key in fields), None)


AnyReward = Annotated[
    Annotated[Classifier, Tag("model")]
    | Annotated[Rule, Tag("function")]
    | Annotated[JobReward, Tag("job")]
    | Annotated[StageReward, Tag("stage")],
    Discriminator(
        _reward_key,
        custom_error_type="reward",
        custom_error_message="give {model: NAME}, {function: NAME}, {job: ID} or {stage: NUMBER}.",
    ),
]


Rewards = Annotated[
    list[AnyReward], Field(max_length=16), BeforeValidator(_listed, json_schema_input_type=AnyReward | list[AnyReward])
]


class Reading(Settings):
    """A stage that takes data through the model."""

    data_kind: ClassVar[DataKind]

    kind: str
    data: Names
    max_rows: int | None = Field(None, ge=1)
    """Take only this many rows of `data`, picked at random by `seed`."""
    max_length: int | None = Field(None, ge=2, le=1_048_576)
    """Most tokens in a row, prompt and reply together. By default 1,024, or the model's limit if that is lower."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Fixes initial weights, data order and sampling."""

    @property
    def datasets(self) -> list[str]:
        return self.data


class Training(Reading):
    adapter_rate: ClassVar[float] = 2e-4
    small_model_boost: ClassVar[float] = 1
    least_warmup: ClassVar[int] = 0

    data: Names = Field(min_length=1)
    """One dataset or several."""
    eval_data: Names = []
    """Held-out rows. Give this or `eval_size`."""
    eval_size: Annotated[float, Field(ge=0, le=10**9)] | Literal["auto"] | None = None
    """Rows of `data` to hold out, or under 1 their share. By default `auto` for `reward` and before `evaluate`."""
    finetune: Literal["lora", "full"] = "lora"
    """`full` trains every weight, unquantised, at a tenth of the default rate, and makes a new backbone."""
    steps: int | None = Field(None, ge=1, le=10_000_000)
    """Updates to run. Give this or `epochs`."""
    epochs: float | None = Field(None, gt=0, le=1000)
    """Passes over the data. By default one, but 32 updates at least for `ppo` and `grpo`."""
    batch_size: int = Field(16, ge=1, le=8192)
    """Rows, pairs or episodes per update, however many passes that takes."""
    learning_rate: float | None = Field(None, gt=0, le=1)
    """Peak rate. By default 0.0002, or 0.0001 for `dpo`, `ppo` and `grpo`. Under a billion parameters, `ppo` gets
    0.0003 and `grpo` 0.0002."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the rate falls after the warm-up: `linear`, `cosine` or `constant`."""
    warmup: float | None = Field(None, ge=0, le=10_000_000)
    """Steps over which the rate rises, or under 1 their share. By default 3%; for `ppo` and `grpo` 16 at least, or half
    of a shorter run."""
    optimizer: Literal["adamw", "adamw_8bit", "paged_adamw_8bit", "adafactor"] = "adamw"
    """`adamw`, `adamw_8bit`, `paged_adamw_8bit` or `adafactor`."""
    weight_decay: float = Field(0.0, ge=0, le=100)
    """Decoupled, on matrices only."""
    max_grad_norm: float = Field(1.0, gt=0)
    """Gradients are clipped to this norm."""
    eval_every: int | None = Field(None, ge=1)
    """Steps between evaluations. There is always one at the end."""
    checkpoint_every: int | None = Field(None, ge=1)
    """Steps between checkpoints. By default there is one every five minutes."""

    @model_validator(mode="after")
    def _nothing_is_said_twice(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give 'steps' or 'epochs', not both.")
        if self.eval_data and self.eval_size is not None:
            raise ValueError("give 'eval_data' or 'eval_size', not both.")
        return self

    @property
    def datasets(self) -> list[str]:
        return self.data + self.eval_data

    @property
    def full(self) -> bool:
        return self.finetune == "full"

    def warmup_steps(self, steps: int) -> float:
        if self.warmup is None:
            return max(WARMUP_SHARE * steps, min(self.least_warmup, steps // 2))
        return self.warmup * steps if self.warmup < 1 else self.warmup

    @property
    def peak_rate(self) -> float:
        return self.learning_rate or self.adapter_rate * (FULL_RATE_SHARE if self.full else 1)


class OnPolicy(Settings):
    policy: EarlierJob | None = None
    """`{job: ID}` takes an earlier job's policy, with its tokenizer, in place of this job's newest."""


class ApplyDelta(Settings):
    kind: Literal["apply_delta"] = "apply_delta"
    delta: Name
    """A model whose weights are differences from those of the job's `model`."""


class Sft(OnPolicy, Training):
    data_kind = "sft"
    kind: Literal["sft"] = "sft"


class Reward(Training):
    data_kind = "preference"
    kind: Literal["reward"] = "reward"
    model: Name | None = None
    """The reward model's own base, when it is not the job's."""


class Dpo(OnPolicy, Training):
    data_kind = "preference"
    adapter_rate = 1e-4
    kind: Literal["dpo"] = "dpo"
    beta: float = Field(0.1, gt=0, le=100)
    """The higher it is, the closer the policy stays to the reference."""


class Reinforcing(OnPolicy, Training):
    """A stage that learns from the scores of the policy's own replies."""

    data_kind = "prompts"
    adapter_rate = 1e-4
    small_model_boost = 2
    least_warmup = 16  # Adam's first steps are as large as its later ones, and on so few rollouts mostly noise.
    batch_size: int = Field(64, ge=2, le=8192)
    """Episodes per update. They are compared with each other, so there are two at least."""
    reward: Rewards = []
    """One reward, or a list of them that adds up. By default the newest `reward` stage."""
    reward_baseline: float = 0.0
    """Taken from every score. It moves only the reported reward, unless `gamma` is under 1."""
    max_new_tokens: int = Field(128, ge=1, le=65_536)
    """Most tokens in a reply, its end token included."""
    temperature: float = Field(1.0, ge=0.01, le=10)
    """Divides the logits, for sampling and for every log-probability."""
    ppo_epochs: int = Field(1, ge=1, le=64)
    """Passes over each rollout."""
    minibatch_size: int | None = Field(None, ge=1, le=8192)
    """Episodes per optimiser step; by default the whole batch."""
    beta: float = Field(0.08, ge=0, le=100)
    """Weight of the KL penalty."""
    early_stop_kl: float | None = Field(None, gt=0)
    """Skip the rest of an update once the policy is this far, per token, from the one that sampled."""
    clip: float = Field(0.2, gt=0)
    """The probability ratio is clipped to this distance from 1."""
    missing_eos_penalty: float = Field(1.0, ge=0)
    """Taken from the score of a reply that was cut off. 0 turns it off."""
    guards: bool = True
    """Stop if the policy collapses, or before the first step if a trained reward model is no better than chance."""

    @property
    def prompts_per_step(self) -> int:
        return self.batch_size


class Ppo(Reinforcing):
    kind: Literal["ppo"] = "ppo"
    small_model_boost = 3
    critic: Literal["head", "adapter"] = "head"
    """A value head on the policy's trunk, or the critic's own adapter, started from the reward model."""
    scale_scores: bool = True
    """Divide scores by twice their standard deviation in the first rollout, if that is over 1."""
    adaptive_kl: bool = False
    """Steer `beta` so that the KL to the reference approaches `kl_target`."""
    kl_target: float = Field(6.0, gt=0)
    """Nats per episode that `adaptive_kl` aims for."""
    kl_horizon: int = Field(10_000, ge=1)
    """Episodes over which `adaptive_kl` moves `beta`."""
    gamma: float = Field(1.0, ge=0, le=1)
    """Discount."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """GAE's lambda."""
    value_clip: float = Field(0.2, gt=0)
    """Values are clipped to this distance from the rollout's."""
    value_weight: float = Field(0.1, ge=0)
    """Weight of the value loss."""


class Grpo(Reinforcing):
    kind: Literal["grpo"] = "grpo"
    beta: float = Field(0.18, ge=0, le=100)
    """Weight of the KL penalty. It is about twice PPO's, as GRPO's scores are scaled to twice the spread."""
    group_size: int = Field(8, ge=2, le=8192)
    """Replies to each prompt, which are compared with each other. It divides `batch_size`."""

    @model_validator(mode="after")
    def _groups_are_whole(self) -> Self:
        if self.batch_size % self.group_size:
            raise ValueError(f"batch_size is {self.batch_size}, which group_size, {self.group_size}, does not divide.")
        return self

    @property
    def prompts_per_step(self) -> int:
        return self.batch_size // self.group_size


class Evaluate(OnPolicy, Reading):
    data_kind = "prompts"
    kind: Literal["evaluate"] = "evaluate"
    data: Names = []
    """Prompts. By default, those that the stage which made the policy held out."""
    reward: Rewards = []
    """A judge: one reward or a list, best one that training never saw. The training reward is reported too."""
    replies: int = Field(256, ge=1, le=8192)
    """To sample from each of the two policies. Prompts repeat if there are fewer."""
    max_new_tokens: int | None = Field(None, ge=1, le=65_536)
    """By default as in training, or else 128."""
    temperature: float | None = Field(None, ge=0.01, le=10)
    """By default as in training, or else 1."""


class Merge(OnPolicy):
    kind: Literal["merge"] = "merge"
    export: Part = "policy"
    """`policy`, or `reward` for the reward model with its head."""
    reward: EarlierJob | None = None
    """With `export: reward`, `{job: ID}` takes an earlier job's, in place of this job's newest."""

    @model_validator(mode="after")
    def _names_what_it_exports(self) -> Self:
        if unused := "reward" * bool(self.reward) if self.export == "policy" else "policy" * bool(self.policy):
            raise ValueError(f"it names a {unused}, and exports the {self.export}. Add 'export: {unused}'.")
        return self


Stage = Annotated[ApplyDelta | Sft | Reward | Ppo | Dpo | Grpo | Evaluate | Merge, Field(discriminator="kind")]
STAGE_KINDS = ("apply_delta", "sft", "reward", "ppo", "dpo", "grpo", "evaluate", "merge")


class Job(Settings):
    name: Name | None = None
    """A label for people."""
    model: Name
    """A Hub id, or a folder under one of the server's `--models` folders. It may be a PEFT adapter."""
    revision: Name | None = None
    """A branch, tag or commit of a Hub `model`. Any Hub id in a job can also end in `@REVISION`."""
    base: Name | None = None
    """The base of a `model` that is an adapter, in place of the one that its config names."""
    tokenizer: Name | None = None
    """A tokenizer in place of the model's own. It may add tokens, but not renumber them."""
    added_tokens: list[Token] = Field([], max_length=10_000)
    """Tokens to add. Their embeddings start at the mean of the others, and are trained and saved."""
    template: Template = "auto"
    """`auto` is the model's own chat template, or `plain` if it has none. `none` keeps prompts byte for byte."""
    quantization: Literal["auto", Quantization] = "auto"
    """`nf4`, `fp4`, `int8` or `none`. `auto` is NF4 on a GPU where 16-bit weights would take over 40% of the budget."""
    double_quantization: bool = True
    """Quantise the scales of 4-bit weights too, which saves 0.4 bits a weight."""
    precision: Literal["auto", Precision] = "auto"
    """Type of the matmuls. `auto` is bf16 from Ampere on, fp16 on older cards and fp32 on a CPU."""
    lora: Lora = Lora()
    """What each new adapter is like. One that is continued keeps its own rank, alpha and targets."""
    stages: list[Stage] = Field(min_length=1, max_length=32)
    """Run in order. Each takes the newest policy and reward model that the stages before it made."""

    @model_validator(mode="after")
    def _every_stage_has_its_inputs(self) -> Self:
        if self.revision and "@" in self.model:
            raise ValueError("give 'revision' or MODEL@REVISION, not both.")
        for index, stage in enumerate(self.stages):
            if problem := self._lacks(stage, index):
                raise ValueError(f"stage {index + 1} ({stage.kind}) {problem}")
        return self

    def _lacks(self, stage: Stage, index: int) -> str | None:
        made = [number for number, earlier in enumerate(self.stages[:index], 1) if isinstance(earlier, Reward)]
        match stage:
            case ApplyDelta() if index:
                return "must be the first."
            case Reinforcing(reward=[]) if not made:
                return "has no reward. Put a 'reward' stage before it, or name one, as in 'reward: {model: NAME}'."
            case Evaluate(data=[]) if stage.policy or self.policy_stage(index) is None:
                return "has no prompts, as no stage before it trains its policy. Give it 'data'."
            case Reinforcing() | Evaluate() if any(
                isinstance(one, StageReward) and one.stage not in made for one in stage.reward
            ):
                return "names a stage as its reward that is not a 'reward' stage before it."
            case Merge(export="reward", reward=None) if not made:
                return "has no reward model. Put a 'reward' stage before it, or give 'reward: {job: ID}'."
        return None

    @property
    def model_name(self) -> str:
        return f"{self.model}@{self.revision}" if self.revision else self.model

    def policy_stage(self, before: int) -> int | None:
        """The last stage that trained the policy."""
        trains = (isinstance(stage, OnPolicy) and isinstance(stage, Training) for stage in self.stages[:before])
        return max((index for index, found in enumerate(trains) if found), default=None)

    def stage_name(self, index: int) -> str:
        """The stage's folder, such as `1-sft`."""
        return f"{index + 1}-{self.stages[index].kind}"

    def dataset_names(self) -> set[str]:
        return {name for stage in self.stages if isinstance(stage, Reading) for name in stage.datasets}

    def model_names(self, *, tokenizer: bool = True) -> set[str]:
        """The Hub ids and folders that it names."""
        names = {self.model_name, self.base, self.tokenizer if tokenizer else None}
        names |= {stage.delta for stage in self.stages if isinstance(stage, ApplyDelta)}
        names |= {stage.model for stage in self.stages if isinstance(stage, Reward)}
        names |= {one.model for one in self._rewards() if isinstance(one, Classifier)}
        return {name for name in names if name}

    def earlier(self) -> dict[str, tuple[EarlierJob, Part]]:
        """What it takes from earlier jobs, by each one's key among its models."""
        taken: list[tuple[object, Part]] = [(one, "reward") for one in self._rewards()]
        taken += [(stage.reward, "reward") for stage in self.stages if isinstance(stage, Merge)]
        taken += [(stage.policy, "policy") for stage in self.stages if isinstance(stage, OnPolicy)]
        return {one.name(part): (one, part) for one, part in taken if isinstance(one, EarlierJob)}

    def _rewards(self) -> list[AnyReward]:
        return [one for stage in self.stages if isinstance(stage, Reinforcing | Evaluate) for one in stage.reward]


def parse_job(given: object) -> Job:
    try:
        return Job.model_validate(given)
    except ValidationError as error:
        raise JobError("\n".join(_explain(problem) for problem in error.errors()[:10])) from None


def _explain(problem: Mapping[str, Any]) -> str:
    where = list(problem["loc"])
    if len(where) > 1 and where[0] == "stages":
        where[:3] = [f"stage {where[1] + 1}" + "".join(f" ({kind})" for kind in where[2:3])]
    if where[1:2] == ["reward"] and len(where) > 2 and isinstance(where[2], int):
        where[1:4] = [f"reward {where[2] + 1}"]
    match problem["type"]:
        case "union_tag_invalid":
            kind = problem["ctx"]["tag"][:100]
            message = f"unknown kind {kind!r}. Use one of: {', '.join(STAGE_KINDS)}."
        case "union_tag_not_found":
            message = f"'kind' is missing. Use one of: {', '.join(STAGE_KINDS)}."
        case _:
            message = problem["msg"].removeprefix("Value error, ")
    return f"{', '.join(map(str, where)) or 'job'}: {message}"
