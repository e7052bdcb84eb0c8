// A job in brief, as every page shows it.

import { tags } from "../dom.js";
import { count, duration, fromNow } from "../format.js";
import { jobTitle, stageTitle } from "../wording.js";

const { a, progress, span } = tags;

export const jobLink = (job) => a({ href: `#/jobs/${job.id}`, class: "job-link" }, jobTitle(job));

export const statusBadge = (job) => span({ class: `badge ${job.status}` }, job.stopping ? "stopping" : job.status);

export const currentStage = (job) => job.stages.find((stage) => stage.status !== "succeeded");

export function stageSummary(stage) {
  const done = stage.status === "succeeded";
  return [
    span({ class: "stage-title" }, stageTitle(stage.kind)),
    progress({
      class: stage.status,
      max: stage.steps || 1,
      value: done ? stage.steps || 1 : stage.step,
      "aria-hidden": "true",
    }),
    span({ class: "quiet small" }, stageProgress(stage)),
  ];
}

function stageProgress({ status, step, steps, reused_from }) {
  if (status === "succeeded") return reused_from ? "reused" : "done";
  if (step > 0) return `${status === "running" ? "step" : `${status} at`} ${count(step)} of ${count(steps)}`;
  return { running: steps ? "loading" : "working", queued: "to come", cancelled: "not run" }[status] ?? status;
}

/** What a job is waiting for, or how long it has to go. */
export function outlook(job) {
  if (job.status === "running") return job.eta_seconds < 1 ? "Nearly done" : `About ${duration(job.eta_seconds)} left`;
  if (job.status !== "queued") return null;
  const start = job.estimated_start_at ? ` It should start ${fromNow(job.estimated_start_at)}.` : "";
  return `Place ${job.queue_position} in the queue, waiting for ${job.waiting_for.replace(/\.$/, "")}.${start}`;
}
