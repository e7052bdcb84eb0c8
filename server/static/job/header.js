// The top of a job's page: its name, what can be done with it, and how it ended.

import { address, jobPath, post } from "../api.js";
import { tags } from "../dom.js";
import { moment } from "../format.js";
import { currentStage, statusBadge } from "../parts/job-summary.js";
import { notice } from "../parts/messages.js";
import { jobTitle } from "../wording.js";
import { stageDownload } from "./downloads.js";
import { lastEvaluation, verdictOf } from "./evaluation.js";

const { a, button, div, h1, h2, p, span, strong } = tags;

const isLearning = (job) => "loss" in currentStage(job).metrics;
const ACTIONS = [
  { action: "pause", words: "Pause", from: ["queued", "running"] },
  { action: "resume", words: "Resume", from: ["paused", "failed", "cancelled"] },
  {
    action: "finish",
    words: "Finish stage",
    from: ["running"],
    when: isLearning,
    question: "End this stage now, with what it has learnt, and go on to the next?",
  },
  {
    action: "cancel",
    words: "Cancel",
    from: ["queued", "running", "paused"],
    question: "Cancel this job? It can be resumed from its last checkpoint.",
  },
];

/** A trial's own settings are cut down, and a copy of them would learn next to nothing. The form keeps its draft. */
const changing = (job) =>
  job.trial
    ? { href: "#/new", words: "Back to the form" }
    : { href: address("#/new", { copy: job.id }), words: "Copy with changes" };

/** `steer` gets the promise of each request. It is false for someone who may not change the job. */
export function jobHeader(job, steer) {
  const offered = ACTIONS.filter(({ from, when }) => steer && from.includes(job.status) && (!when || when(job)));
  const control = ({ action, words, question }) => {
    const onclick = () => {
      if (!question || confirm(question)) steer(post(jobPath(job.id, `/${action}`)));
    };
    return button({ onclick, disabled: job.stopping && action !== "cancel" }, words);
  };
  return div(
    { class: "spread" },
    div(
      {},
      div(
        { class: "title-line" },
        h1({}, jobTitle(job)),
        statusBadge(job),
        job.trial && span({ class: "badge" }, "trial"),
      ),
      p(
        { class: "quiet" },
        [job.name && job.id, job.owner, job.model, job.card !== "local" && job.card, moment(job.created_at)]
          .filter(Boolean)
          .join(" · "),
      ),
    ),
    div(
      { class: "actions" },
      offered.map(control),
      job.spec && a({ class: "button", href: changing(job).href }, changing(job).words),
    ),
  );
}

/** The server's message names the cause and its remedy. This adds how to apply one here. */
export const failure = (job) =>
  notice(
    "error",
    h2({}, "Why it failed"),
    p({ class: "cause" }, job.error),
    p(
      { class: "small" },
      `To change a setting, choose ${changing(job).words}: finished stages that stay the same are not run again. `,
      "If the cause has passed, Resume carries on from the last checkpoint.",
    ),
  );

export function success(job) {
  if (job.trial) return notice("info", "The trial passed. It ran only a few steps, so start the job itself to train.");
  const evaluation = lastEvaluation(job);
  const trainedOn = job.stages.findLastIndex((stage) => "loss" in stage.metrics) > job.stages.indexOf(evaluation);
  const verdict = evaluation && !trainedOn ? verdictOf(evaluation.metrics) : null;
  const made = job.stages.findLast((stage) => stage.kind !== "evaluate");
  if (!made) return verdict && notice(verdict.level, verdict.words);
  const what = made.output.endsWith("/adapter") ? "adapter" : "model";
  const library = { adapter: "peft, on its base model", model: "transformers" }[what];
  return notice(
    verdict?.level ?? "success",
    div(
      { class: "spread" },
      p({}, strong({}, `The ${what} is ready. `), verdict && `${verdict.words} `, `It loads with ${library}.`),
      a({ class: "button primary", href: stageDownload(job, made), download: "" }, `Download the ${what}`),
    ),
  );
}
