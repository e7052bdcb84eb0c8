"""The server's answers. They stay plain JSON, so that an older client can read a newer server's."""

from typing import Any, Literal, NotRequired, TypedDict

Status = Literal["queued", "running", "paused", "succeeded", "failed", "cancelled"]
ENDED: tuple[Status, ...] = ("succeeded", "failed", "cancelled")
LOCAL_CARD = "local"
"""The id of a server's one card, when it has no cluster."""


class Stage(TypedDict):
    name: str
    output: str
    """Its folder among the job's artifacts."""
    kind: str
    status: Status
    step: int
    steps: int
    metrics: dict[str, float]
    eta_seconds: float
    reused_from: NotRequired[str | None]


class Job(TypedDict):
    id: str
    name: str | None
    owner: str
    model: str
    status: Status
    card: str | None
    """The id of the one that it has now."""
    stopping: bool
    stages: list[Stage]
    trial: bool
    priority: int
    queue_position: int | None
    estimated_start_at: float | None
    waiting_for: str | None
    eta_seconds: float | None
    error: str | None
    spec: dict[str, Any] | None
    """None for someone else's job."""
    folder: str | None
    """On the server. Only admins are told."""
    created_at: float
    started_at: float | None
    finished_at: float | None


class Queue(TypedDict):
    data: list[Job]
    drained_by: str | None
    slice_seconds: float
    recent_seconds: dict[str, float]


class Reservation(TypedDict):
    id: str
    owner: str
    card: str
    bytes: int
    ready: bool
    created_at: float
    ends_at: float


class Gpu(TypedDict):
    """With the sizes that the API's reference lists."""

    id: str
    name: str
    job: str | None
    lost: str | None
    processes: list[dict[str, Any]]
    reservations: list[Reservation]


class Mechanics(TypedDict):
    packed: bool
    tokens_per_pass: int
    recomputed_layers: int
    rollout_rows: int
    cache_tokens: int
    keeps_prompts: bool
    folds_adapters: bool
    backbone_leaves: bool
    moments_on_host: bool
    embeddings_on_host: bool
    activations_on_host: bool
    streamed_layers: int


class StageForecast(TypedDict):
    name: str
    kind: str
    fits: bool
    peak_bytes: int
    phases: dict[str, dict[str, int]]
    plan: Mechanics | None
    host_bytes: int
    disk_bytes: int
    steps: int
    seconds: float
    measured_lengths: bool
    problem: str | None


class Span(TypedDict):
    text: str
    learnt: bool


class Rendered(TypedDict):
    label: str
    spans: list[Span]


class DataReport(TypedDict):
    used: int
    held_out: int
    cut: int
    skipped: dict[str, int]
    example: list[Rendered]
    lengths: dict[str, float] | None
    """None if only the first rows were read."""
    new_tokens: int


class Forecast(TypedDict):
    fits: bool
    card: dict[str, Any]
    budget_bytes: int
    precision: str
    quantization: str
    stages: list[StageForecast]
    host_bytes: int
    disk_bytes: int
    seconds: float
    changes: list[str]
    problem: str | None
    data: dict[str, DataReport]
    """By the name of each stage whose rows have been measured."""
    notes: list[str]


class Finding(TypedDict):
    subject: str
    level: Literal["ok", "warning", "problem"]
    message: str
    remedy: str | None


class SkippedRow(TypedDict):
    line: int
    reason: str


class Skipped(TypedDict):
    count: int
    reasons: list[SkippedRow]


class Dataset(TypedDict):
    id: str
    name: str
    kinds: list[str]
    rows_by_kind: dict[str, int]
    rows: int
    skipped: Skipped
    preview: list[dict[str, Any]]


class Event(TypedDict):
    id: int
    time: float
    type: str
    stage: str | None
    step: int | None
    message: NotRequired[str]
    metrics: NotRequired[dict[str, float]]


class Sample(Event):
    prompt: str
    reply: str
    score: float | None


class Checkpoint(TypedDict):
    id: str
    stage: str
    step: int
    best: bool
    newest: bool
    metrics: dict[str, float]


class LogLine(TypedDict):
    id: str
    stage: str
    text: str


class Artifact(TypedDict):
    path: str
    bytes: int
    sha256: str


class User(TypedDict):
    name: str
    admin: bool
    revoked_at: float | None
    max_jobs: int
    max_disk_bytes: int
    token: NotRequired[str]
    cancelled: NotRequired[list[str]]


class Webhook(TypedDict):
    host: str
    waiting: int
    last_error: str | None
    secret: NotRequired[str]


class Delivery(TypedDict):
    delivered: bool
    error: str | None
