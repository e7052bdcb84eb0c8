// Whether the job in the form fits the card, and how long it takes, kept up to date as it changes.

import { Problem, post } from "../api.js";
import { patch, tags } from "../dom.js";
import { duration, plural, size } from "../format.js";
import { bar } from "../parts/layout.js";
import { notice } from "../parts/messages.js";
import { oneAtATime } from "../polling.js";
import { stageTitle } from "../wording.js";

const { details, div, li, mark, p, span, strong, summary, ul } = tags;

const TYPING_MS = 400;

export class Fit {
  element = div({ class: "stack tight", "aria-live": "polite" });
  #job = null;
  #timer = null;
  // Measuring the rows takes seconds, so it has a lane of its own, and never holds up an estimate.
  #estimate = oneAtATime(() => this.#ask(false));
  #measure = oneAtATime(() => this.#ask(true));

  constructor(signal) {
    signal.addEventListener("abort", () => this.stop());
  }

  follow(job) {
    this.stop();
    const lack = lackOf(job);
    this.element.ariaBusy = !lack;
    if (lack) return patch(this.element, p({ class: "quiet" }, lack));
    if (!this.element.querySelector(".verdict")) patch(this.element, p({ class: "quiet" }, "Checking…"));
    this.#job = structuredClone(job);
    this.#timer = setTimeout(this.#estimate, TYPING_MS);
  }

  stop() {
    clearTimeout(this.#timer);
    this.#job = null;
  }

  async #ask(measure) {
    const job = this.#job;
    if (!job) return;
    const answer = await post("v1/plans", job, { measure }).catch((problem) => problem);
    if (job !== this.#job) return;
    this.element.ariaBusy = false;
    if (answer instanceof Problem) return patch(this.element, notice("error", answer.message));
    const measuring = !measure && answer.stages.some(({ name, plan }) => plan && !answer.data[name]);
    patch(this.element, report(answer, measuring));
    if (measuring) this.#measure();
  }
}

/** What a job that is only begun still needs, in kinder words than a refusal's. */
export function lackOf(job) {
  if (!job.stages.length) return "Add a file to see whether the job fits, and how long it takes.";
  if (!job.model) return "Pick a model to see whether the job fits, and how long it takes.";
  return null;
}

function report(plan, measuring) {
  const stageLine = ({ kind, fits, peak_bytes, seconds, steps }) =>
    li(
      { class: "small" },
      div(
        { class: "spread" },
        span({}, stageTitle(kind), steps > 1 && span({ class: "quiet" }, ` ${plural(steps, "step")}`)),
        span({ class: "quiet" }, size(peak_bytes), fits && ` · ${duration(seconds)}`),
      ),
      bar([{ amount: peak_bytes, colour: fits ? "accent" : "bad" }], Math.max(plan.budget_bytes, peak_bytes)),
    );
  const assumes = plan.stages.some((stage) => !stage.measured_lengths);
  const verdict = plan.fits ? "It fits" : measuring ? "It may not fit" : "It does not fit";
  const examples = Object.entries(plan.data);
  return [
    p(
      { class: "verdict" },
      strong({ class: `large ${plan.fits ? "good" : "bad"}` }, verdict),
      plan.fits && `, and takes ${assumes ? "up to" : "about"} ${duration(plan.seconds)}.`,
    ),
    ul({ class: "stack tight" }, plan.stages.map(stageLine)),
    p(
      { class: "quiet small" },
      `Of ${size(plan.budget_bytes)} on ${plan.card.device === "cpu" ? "the CPU" : plan.card.name}. It writes ${size(plan.disk_bytes)}.`,
      assumes && " This takes every row to be as long as is allowed.",
      measuring && " Yours are being measured…",
    ),
    div(
      {},
      plan.problem && notice("warning", plan.problem),
      plan.notes.map((note) => notice("info", note)),
    ),
    examples.length > 0 && details({ class: "more" }, summary({}, "What the model reads"), examples.map(dataReport)),
  ];
}

function dataReport([stage, { used, held_out, cut, skipped, example }]) {
  const counts = [`${plural(used, "row")} used`, held_out && `${held_out} held out`, cut && `${cut} cut`];
  counts.push(...Object.entries(skipped).map(([reason, rows]) => `${rows} skipped (${reason})`));
  const text = ({ spans }) =>
    p(
      { class: "said rendered" },
      spans.map(({ text, learnt }) => (learnt ? mark({ title: "Learnt" }, text) : text)),
    );
  return div(
    { class: "stack tight small" },
    p({}, strong({}, stage), `: ${counts.filter(Boolean).join(", ")}.`),
    example.map(text),
  );
}
