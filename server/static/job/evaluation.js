// Whether the model got better: an evaluation's verdict, its figures, and replies side by side.

import { getStart } from "../api.js";
import { patch, tags } from "../dom.js";
import { number, percent } from "../format.js";
import { heading } from "../parts/layout.js";
import { notice } from "../parts/messages.js";
import { artifactPath } from "./downloads.js";
import { reply } from "./replies.js";

const { button, dd, div, dl, dt, p, section } = tags;

const FIRST_SHOWN = 5;
const MORE_SHOWN = 10;
const BYTES_READ = 2 ** 19;

/** Those figures that the evaluation has, as `{ title, value, detail }`. */
export function resultsOf(metrics) {
  const interval = (name, format) =>
    `${name}_low` in metrics && `${format(metrics[`${name}_low`])} to ${format(metrics[`${name}_high`])}`;
  const single = (name, title, format, detail) => name in metrics && { title, value: format(metrics[name]), detail };
  const change = (name, title, format, detail) =>
    `${name}_after` in metrics && {
      title,
      value: `${format(metrics[`${name}_before`])} → ${format(metrics[`${name}_after`])}`,
      detail,
    };
  const gain = (name) => interval(`${name}_gain`, number) && `a gain of ${interval(`${name}_gain`, number)}`;
  return [
    single("win_rate", "New reply wins", percent, interval("win_rate", percent)),
    change("reward", "Reward", number, gain("reward")),
    change("training_reward", "Training reward", number, gain("training_reward")),
    single("kl", "KL", number, "nats a reply"),
    change("reply_tokens", "Length", number, "tokens"),
    change("distinct", "Distinct", percent, "of replies"),
    change("never_ended", "Never ended", percent, "of replies"),
  ].filter(Boolean);
}

const isReport = ({ kind, status }) => kind === "evaluate" && status === "succeeded";

export const lastEvaluation = (job) => job.stages.findLast(isReport);

/** The notes that stand beside a stage's figures. */
export const warningsOf = (stage, notes) =>
  notes.filter((note) => isReport(stage) && note.stage === stage.name && note.level === "warning");

/** Null if nothing scored the replies. */
export function verdictOf({ reward_gain_low: low, reward_gain_high: high }) {
  if (low === undefined) return null;
  if (low > 0) return { level: "success", words: "Its replies score better than before." };
  const words = high < 0 ? "Its replies score worse than before." : "The change in its score could be chance.";
  return { level: "warning", words };
}

export class EvaluationPanel {
  element = section({ class: "panel" });
  #pairs = null;
  #shown = FIRST_SHOWN;

  async update(job, stage, notes) {
    if (!isReport(stage)) return;
    const pairs = (this.#pairs ??= await pairsOf(job, stage));
    const showMore = () => {
      this.#shown += MORE_SHOWN;
      this.update(job, stage, notes);
    };
    patch(
      this.element,
      heading("Evaluation", p({ class: "quiet small" }, "Before → after training. Ranges are 95% intervals.")),
      dl({ class: "figures" }, resultsOf(stage.metrics).map(figure)),
      warningsOf(stage, notes).map((note) => notice("warning", note.message)),
      pairs.slice(0, this.#shown).map(pair),
      pairs.length > this.#shown && div({}, button({ onclick: showMore }, "More replies")),
    );
  }
}

/** The file's start is plenty to read, and the rest is a download. */
async function pairsOf(job, stage) {
  const text = await getStart(artifactPath(job, `${stage.output}/replies.jsonl`), BYTES_READ).catch((error) =>
    error.status === 404 ? "" : Promise.reject(error),
  );
  const wholeLines = text.split("\n").slice(0, -1);
  return wholeLines.map((line) => JSON.parse(line));
}

const figure = ({ title, value, detail }) =>
  div(
    {},
    dt({ class: "quiet small" }, title),
    dd({ class: "large" }, value),
    detail && dd({ class: "quiet small" }, detail),
  );

const pair = ({ prompt, before, after, score_before, score_after }) =>
  div(
    { class: "exchange" },
    p({ class: "prompt" }, prompt),
    div({ class: "halves" }, reply("Before", before, score_before), reply("After", after, score_after)),
  );
