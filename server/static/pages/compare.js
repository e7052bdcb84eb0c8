// Several runs on one chart, with the settings in which they differ.

import { get, getAll, jobPath } from "../api.js";
import { patch, tags } from "../dom.js";
import { lastEvaluation, resultsOf } from "../job/evaluation.js";
import { ChartBoard } from "../parts/chart-board.js";
import { jobLink, statusBadge } from "../parts/job-summary.js";
import { heading, seriesColour, swatch } from "../parts/layout.js";
import { deadEnd, nothing } from "../parts/messages.js";
import { keepFresh, showTrouble } from "../polling.js";
import { jobTitle, stageTitle } from "../wording.js";

const { button, div, h1, section, span, table, tbody, td, th, thead, tr } = tags;

export const MOST_RUNS = 8;

export async function comparePage({ signal, query }) {
  const ids = [...new Set(query.getAll("job"))];
  if (ids.length < 2 || ids.length > MOST_RUNS)
    return deadEnd(`Tick 2 to ${MOST_RUNS} jobs in the list to compare them.`);
  const fileNames = new Map((await getAll("v1/datasets")).map(({ id, name }) => [id, `${name} (${id})`]));
  const [kinds, settings, results] = [
    div({ class: "actions" }),
    section({ class: "panel" }),
    section({ class: "panel" }),
  ];
  const board = new ChartBoard("Metrics", signal);
  let jobs, kind;

  function drawCharts() {
    const trained = jobs.flatMap((job) => job.stages.filter((stage) => "loss" in stage.metrics));
    kind ??= trained.at(-1)?.kind;
    const choose = (each) => () => {
      kind = each;
      drawCharts().catch((error) => showTrouble(error.message));
    };
    const choice = (each) => button({ "aria-pressed": `${each === kind}`, onclick: choose(each) }, stageTitle(each));
    patch(kinds, [...new Set(trained.map((stage) => stage.kind))].map(choice));
    return board.update(jobs.flatMap((job, index) => runsOf(job, index, kind, jobs)));
  }

  await keepFresh(signal, async () => {
    jobs = await Promise.all(ids.map((id) => get(jobPath(id))));
    const closed = jobs.find((job) => !job.spec);
    if (closed) throw new Error(`${closed.id} belongs to ${closed.owner}, who has not shared it with you.`);
    const differing = sideBySide(
      jobs.map((job) => settingsOf(job.spec, fileNames)),
      "not set",
    ).filter(([, ...values]) => new Set(values).size > 1);
    const evaluated = sideBySide(jobs.map(lastResults), "–");
    patch(
      settings,
      heading("Settings that differ"),
      differing.length ? byRun(jobs, differing) : nothing("These runs have the same settings."),
    );
    patch(results, evaluated.length > 0 && [heading("Evaluation"), byRun(jobs, evaluated)]);
    await drawCharts();
  });
  return div({ class: "stack" }, h1({}, `Comparing ${ids.length} runs`), kinds, board.element, settings, results);
}

function runsOf(job, index, kind, jobs) {
  const stages = job.stages.filter((stage) => stage.kind === kind);
  const hasNamesake = jobs.some((other) => other !== job && jobTitle(other) === jobTitle(job));
  const label = (stage) =>
    [jobTitle(job), hasNamesake && job.id, stages.length > 1 && stage.name].filter(Boolean).join(" ");
  return stages.map((stage) => ({ job, stage, label: label(stage), colour: seriesColour(index) }));
}

/** Flat, and with stages named by kind, so that `ppo` meets `ppo` wherever it stands in each job. */
function settingsOf({ name, stages, ...job }, fileNames) {
  const seen = {};
  for (const { kind, ...stage } of stages) {
    seen[kind] = (seen[kind] ?? 0) + 1;
    job[seen[kind] > 1 ? `${kind} ${seen[kind]}` : kind] = stage;
  }
  const flat = (value, path) => {
    if (value === null || typeof value !== "object")
      return value === null ? [] : [[path, fileNames.get(value) ?? `${value}`]];
    const isOnly = Array.isArray(value) && value.length === 1;
    return Object.entries(value).flatMap(([key, part]) => flat(part, isOnly ? path : path ? `${path}.${key}` : key));
  };
  return new Map([["stages", stages.map(({ kind }) => kind).join(" → ")], ...flat(job, "")]);
}

function lastResults(job) {
  const stage = lastEvaluation(job);
  return new Map(stage ? resultsOf(stage.metrics).map(({ title, value }) => [title, value]) : []);
}

/** From a map for each run, a row for each key. */
function sideBySide(maps, lacking) {
  const keys = new Set(maps.flatMap((map) => [...map.keys()]));
  return [...keys].map((key) => [key, ...maps.map((map) => map.get(key) ?? lacking)]);
}

function byRun(jobs, rows) {
  const column = (job, index) =>
    th({ scope: "col" }, span({ class: "title-line" }, swatch(seriesColour(index)), jobLink(job), statusBadge(job)));
  const row = ([name, ...values]) =>
    tr(
      {},
      th({ scope: "row" }, name),
      values.map((value) => td({}, value)),
    );
  return div(
    { class: "scrolls", tabindex: 0 },
    table({ class: "by-run" }, thead({}, tr({}, td({}), jobs.map(column))), tbody({}, rows.map(row))),
  );
}
