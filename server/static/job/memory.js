// A stage's memory by phase, planned against measured, and what it moves between the host and the GPU.

import { tags } from "../dom.js";
import { duration, plural, size } from "../format.js";
import { bar, heading, legend, seriesColour } from "../parts/layout.js";

const { div, p, span } = tags;

const USES = {
  weights: "weights",
  adapters: "adapters",
  optimiser: "optimiser",
  kv_cache: "KV cache",
  activations: "activations",
  logits: "logits",
};
const PHASES = {
  rollout: "Roll out",
  score: "Score",
  estimate: "Estimate",
  learn: "Learn",
  step: "Optimise",
  check: "Check",
};
const ON_HOST = {
  backbone_leaves: "the backbone, while a reward model scores",
  moments_on_host: "the optimiser's moments",
  embeddings_on_host: "the embeddings",
  activations_on_host: "saved activations",
};

/** `curves` holds each phase's measured peaks. Those are of tensors, so the context stands apart from both figures. */
export function memoryReport(plan, metrics, curves) {
  const { budget_bytes: budget, device } = plan.card;
  const phases = Object.entries(plan.phases).map(([name, usage]) => {
    const peaks = curves[`${name}_peak_bytes`]?.high;
    return { name, usage, measured: peaks && Math.max(...peaks), seconds: metrics[`${name}_seconds`] };
  });
  const context = { colour: "neutral", label: device === "cpu" ? "the process" : "CUDA context" };
  const uses = Object.entries(USES).map(([use, label], index) => ({ use, label, colour: seriesColour(index) }));
  const isMeasured = phases.some((phase) => phase.measured);
  const whole = Math.max(
    budget,
    ...phases.map(({ usage, measured }) => usage.context + (measured ?? 0)),
    plan.peak_bytes,
  );

  function row({ name, usage, measured, seconds }) {
    const planned = uses.map((each) => ({
      ...each,
      amount: usage[each.use],
      label: `${each.label} ${size(usage[each.use])}`,
    }));
    const tensors = planned.reduce((sum, part) => sum + part.amount, 0);
    const seen = [
      { amount: usage.context, colour: "clear" },
      { amount: measured, colour: "ink" },
    ];
    return div(
      { class: "phase" },
      span({}, PHASES[name] ?? name, seconds > 0 && span({ class: "quiet small" }, ` ${duration(seconds)}`)),
      div(
        { class: "bars" },
        bar([{ ...context, amount: usage.context }, ...planned], whole),
        measured > 0 && bar(seen, whole),
      ),
      span({ class: "quiet small" }, `${size(tensors)} planned`, measured > 0 && `, ${size(measured)} measured`),
    );
  }

  return [
    heading(
      "Memory by phase",
      p({ class: "quiet small" }, `Peak ${size(plan.peak_bytes)} of a budget of ${size(budget)}, as planned`),
    ),
    div({ class: "phases" }, phases.map(row)),
    legend([
      context,
      ...uses.filter(({ use }) => phases.some(({ usage }) => usage[use])),
      ...(isMeasured ? [{ colour: "ink", label: "measured peak" }] : []),
    ]),
    p(
      { class: "quiet small" },
      device === "cpu" ? "On a CPU nothing is measured, and nothing needs to move." : moves(metrics),
      waitingOnHost(plan.plan),
    ),
  ];
}

function moves(metrics) {
  if (!("seconds" in metrics)) return "Peaks and moves are measured at each step.";
  const move = (direction, where) =>
    metrics[`${direction}_bytes`] &&
    `${size(metrics[`${direction}_bytes`])} to the ${where} in ${duration(metrics[`${direction}_seconds`] ?? 0)}`;
  const made = [move("upload", "GPU"), move("download", "host")].filter(Boolean);
  return `The last step moved ${made.join(", and ") || "nothing between the host and the GPU"}.`;
}

function waitingOnHost(mechanics) {
  const waiting = Object.keys(ON_HOST)
    .filter((name) => mechanics?.[name])
    .map((name) => ON_HOST[name]);
  if (mechanics?.streamed_layers) waiting.push(plural(mechanics.streamed_layers, "layer"));
  return waiting.length > 0 && ` Waiting on the host: ${waiting.join("; ")}.`;
}
