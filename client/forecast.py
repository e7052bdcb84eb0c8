"""A job's forecast, for people."""

from collections.abc import Iterator

from onecard.client.data_report import show_data
from onecard.client.records import Forecast, Mechanics, StageForecast
from onecard.client.screen import Screen
from onecard.client.wording import duration

ITEMS = ("weights", "adapters", "optimiser", "kv_cache", "activations", "logits", "context")
HEADER = ("GiB", "weights", "adapters", "optimiser", "KV cache", "activations", "logits", "context", "total")
GIB = 2**30


def show_forecast(forecast: Forecast, screen: Screen) -> None:
    settings = f"precision {forecast['precision']}, quantization {forecast['quantization']}"
    screen.say(f"For {forecast['card']['name']} with a budget of {_size(forecast['budget_bytes'])}: {settings}.")
    for stage in forecast["stages"]:
        _show_stage(stage, screen)
        if report := forecast["data"].get(stage["name"]):
            show_data(report, screen)
    for note in forecast["notes"]:
        screen.say(f"\n{note}", "yellow")
    if forecast["problem"]:
        screen.say(f"\n{forecast['problem']}", "red")
    else:
        peak = max(stage["peak_bytes"] for stage in forecast["stages"])
        screen.say(f"\nIt fits, with a peak of {_size(peak)}. {_costs(forecast)}", "green")


def _show_stage(stage: StageForecast, screen: Screen) -> None:
    steps = f"{stage['steps']:,} step{'s' * (stage['steps'] != 1)}, " if stage["steps"] else ""
    verdict = "peak" if stage["fits"] else "does not fit: at least"
    screen.say(f"\n{stage['name']}: {steps}{verdict} {_size(stage['peak_bytes'])}", "bold")
    rows = [
        [phase, *(f"{size / GIB:.2f}" if size else "-" for size in (*map(usage.get, ITEMS), sum(usage.values())))]
        for phase, usage in stage["phases"].items()
    ]
    screen.table(HEADER, rows, figures=True)
    if plan := stage["plan"]:
        screen.say(f"{'Plan' if stage['fits'] else 'Smallest plan'}: {'; '.join(_mechanics(plan))}.")
    if not stage["measured_lengths"]:
        screen.say("Its rows are not measured yet, so each is taken to have max_length tokens.", "dim")
    screen.say(_costs(stage))


def _mechanics(plan: Mechanics) -> Iterator[str]:
    yield f"{plan['tokens_per_pass']:,} tokens a pass, {'packed' if plan['packed'] else 'padded'}"
    if plan["rollout_rows"]:
        yield f"rollouts up to {plan['rollout_rows']:,} at a time"
    if plan["keeps_prompts"]:
        yield "prompts kept from the rollout"
    yield f"{plan['recomputed_layers'] or 'no'} layer{'s' * (plan['recomputed_layers'] != 1)} recomputed"
    offloads = {
        "the policy while the reward model scores": plan["backbone_leaves"],
        "optimiser state": plan["moments_on_host"],
        "embeddings": plan["embeddings_on_host"],
        "saved activations": plan["activations_on_host"],
    }
    if any(offloads.values()):
        yield f"on the host: {', '.join(what for what, chosen in offloads.items() if chosen)}"
    if plan["streamed_layers"]:
        yield f"frozen layers streamed from the host ({plan['streamed_layers']}), which is slow"


def _costs(of: Forecast | StageForecast) -> str:
    return f"Host memory {_size(of['host_bytes'])}, disk {_size(of['disk_bytes'])}, about {duration(of['seconds'])}."


def _size(size: int) -> str:
    return f"{size / GIB:.2f} GiB"
