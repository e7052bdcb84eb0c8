// The kept steps of a job, and new jobs that start from one.

import { address } from "../api.js";
import { tags } from "../dom.js";
import { count, number } from "../format.js";
import { grid } from "../parts/layout.js";
import { HEADLINES } from "../wording.js";

const { a, div, span } = tags;

export function checkpointList(job, checkpoints) {
  const row = ({ stage, step, best, newest, metrics }) => {
    const index = job.stages.findIndex(({ name }) => name === stage);
    const link = (use, words) => a({ href: address("#/new", { copy: job.id, stage: index + 1, step, use }) }, words);
    const isPolicy = job.stages[index].kind !== "reward";
    return [
      span({ class: "title-line" }, `${stage}, step ${count(step)}`, best && mark("best"), newest && mark("newest")),
      inBrief(metrics),
      div(
        { class: "links" },
        isPolicy && [link("evaluate", "Evaluate"), link("continue", "Continue")],
        link("merge", "Merge"),
      ),
    ];
  };
  return grid(["Checkpoint", "Metrics", "New job"], checkpoints.map(row));
}

const mark = (words) => span({ class: "badge" }, words);

const inBrief = (metrics) =>
  HEADLINES.flatMap((name) => [`eval_${name}`, name].find((each) => each in metrics) ?? [])
    .slice(0, 2)
    .map((name) => `${name} ${number(metrics[name])}`)
    .join(", ");
