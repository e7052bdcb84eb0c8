// Everyone's jobs, newest first, and the choice of runs to compare.

import { address, get } from "../api.js";
import { patch, tags } from "../dom.js";
import { count, moment } from "../format.js";
import { currentStage, jobLink, statusBadge } from "../parts/job-summary.js";
import { grid } from "../parts/layout.js";
import { nothing } from "../parts/messages.js";
import { keepFresh } from "../polling.js";
import { jobTitle, stageTitle } from "../wording.js";
import { MOST_RUNS } from "./compare.js";

const { a, button, div, h1, input, section, span } = tags;

const PAGE_SIZE = 50;
/** Outlives the page, so that runs can be picked from newer and older jobs. */
const chosen = new Set();

export async function jobsPage({ signal, query }) {
  const page = div({ class: "stack" });
  const after = query.get("after");
  let jobs;

  function choice(job) {
    const box = input({
      type: "checkbox",
      "aria-label": `Compare ${jobTitle(job)}`,
      disabled: !job.spec || (chosen.size >= MOST_RUNS && !chosen.has(job.id)),
      onchange: () => {
        if (!chosen.delete(job.id)) chosen.add(job.id);
        draw();
      },
    });
    box.checked = chosen.has(job.id);
    return box;
  }

  function compare() {
    location.hash = address("#/compare", { job: [...chosen] });
    chosen.clear();
  }

  function draw() {
    const rows = jobs.data.map((job) => [
      span({ class: "title-line" }, choice(job), jobLink(job)),
      statusBadge(job),
      progressWords(job),
      job.owner,
      job.model,
      moment(job.created_at),
    ]);
    const compareWords = chosen.size < 2 ? "Tick runs to compare" : `Compare ${chosen.size} runs`;
    patch(
      page,
      div(
        { class: "spread" },
        h1({}, "Jobs"),
        rows.length > 0 && button({ disabled: chosen.size < 2, onclick: compare }, compareWords),
      ),
      section(
        { class: "panel" },
        rows.length
          ? grid(["Job", "Status", "Stages", "Owner", "Model", "Submitted"], rows)
          : nothing("There are no jobs yet.", a({ class: "button primary", href: "#/new" }, "Start a job")),
      ),
      div(
        { class: "actions" },
        after && a({ class: "button", href: "#/jobs" }, "Newest"),
        jobs.has_more && a({ class: "button", href: address("#/jobs", { after: jobs.data.at(-1).id }) }, "Older"),
      ),
    );
  }

  await keepFresh(signal, async () => {
    jobs = await get("v1/jobs", { after, limit: PAGE_SIZE });
    draw();
  });
  return page;
}

function progressWords(job) {
  const stage = currentStage(job);
  if (!stage?.step) return job.stages.map(({ kind }) => kind).join(" → ");
  return `${stageTitle(stage.kind)}, step ${count(stage.step)} of ${count(stage.steps)}`;
}
