// The card: who has it, who waits, what holds its memory, and who has had it lately.

import { get, getAll } from "../api.js";
import { patch, tags } from "../dom.js";
import { duration, fromNow, moment, percent, size } from "../format.js";
import { jobLink, outlook, stageSummary, statusBadge } from "../parts/job-summary.js";
import { bar, grid, heading, legend, seriesColour } from "../parts/layout.js";
import { nothing, notice } from "../parts/messages.js";
import { keepFresh } from "../polling.js";
import { jobTitle } from "../wording.js";

const { a, div, h1, h3, li, ol, p, section, span, ul } = tags;

const QUEUE_SHOWN = 100;
const HOLDERS_NAMED = 5;

export async function cardPage({ signal }) {
  const page = div({ class: "stack" });
  await keepFresh(signal, async () => {
    const [cards, queue] = await Promise.all([getAll("v1/gpus"), get("v1/queue", { limit: QUEUE_SHOWN })]);
    patch(
      page,
      h1({}, cards.length > 1 ? "The cards" : "The card"),
      div({}, queue.drained_by && notice("warning", `${queue.drained_by} has drained the queue, so no job starts.`)),
      cards.map((card) =>
        cardPanel(
          card,
          queue.data.find((job) => job.id === card.job),
        ),
      ),
      div({ class: "two-columns" }, queuePanel(queue), sharesPanel(queue.recent_seconds)),
    );
  });
  return page;
}

function cardPanel(card, job) {
  const name = card.device === "cpu" && card.id === "local" ? "No GPU: jobs run on the CPU" : card.name;
  return section(
    { class: "panel" },
    heading(name, card.id !== "local" && span({ class: "quiet" }, card.id)),
    div({}, card.lost && notice("error", `The card cannot be used now. ${card.lost}`)),
    div({ class: "two-columns" }, job ? holder(job) : vacancy(card), !card.lost && memory(card)),
  );
}

const holder = (job) =>
  div(
    { class: "stack tight" },
    div({ class: "title-line" }, h3({ class: "large" }, jobLink(job)), statusBadge(job)),
    p({ class: "quiet" }, `${job.owner} · ${job.model}`),
    ol(
      { class: "stages" },
      job.stages.map((stage) => li({ class: "stage" }, stageSummary(stage))),
    ),
    p({}, outlook(job)),
  );

const vacancy = (card) =>
  nothing("No job has the card.", !card.lost && a({ class: "button primary", href: "#/new" }, "Start a job"));

function memory(card) {
  const used = card.total_bytes - card.free_bytes;
  const named = card.processes
    .filter((process) => process.bytes)
    .sort((one, other) => other.bytes - one.bytes)
    .slice(0, HOLDERS_NAMED)
    .map(({ name, pid, bytes }, index) => ({
      amount: bytes,
      colour: seriesColour(index),
      label: `${name ?? "a process"} (pid ${pid}) ${size(bytes)}`,
    }));
  const rest = named.reduce((left, part) => left - part.amount, used);
  const unnamed = { amount: rest, colour: "neutral", label: `${named.length ? "other" : "in use"} ${size(rest)}` };
  const parts = rest > 0 ? [...named, unnamed] : named;
  return div(
    { class: "stack tight" },
    h3({}, "Memory now"),
    p({}, span({ class: "large" }, size(card.free_bytes)), ` free of ${size(card.total_bytes)}`),
    bar(parts, card.total_bytes),
    legend(parts),
    p({ class: "quiet small" }, `A job may take ${size(card.budget_bytes)}.`),
    card.reservations.map(({ owner, bytes, ends_at }) =>
      p({ class: "small" }, `${owner} has reserved ${size(bytes)} until ${moment(ends_at)}.`),
    ),
  );
}

function queuePanel(queue) {
  const titles = new Map(queue.data.map((job) => [job.id, jobTitle(job)]));
  const rows = queue.data
    .filter((job) => job.status === "queued")
    .map((job) => [
      [span({ class: "quiet" }, `${job.queue_position}. `), jobLink(job)],
      job.owner,
      span({ class: "unbroken" }, job.estimated_start_at ? fromNow(job.estimated_start_at) : "not known"),
      span({ class: "unbroken" }, duration(job.eta_seconds)),
      span(
        { class: "quiet small" },
        job.waiting_for.replace(/job-\w+/g, (id) => titles.get(id) ?? id),
      ),
    ]);
  return section(
    { class: "panel" },
    heading("Queue"),
    rows.length ? grid(["Job", "Owner", "Starts", "Takes", "Waits for"], rows) : nothing("Nobody is waiting."),
    queue.has_more && p({ class: "quiet small" }, "More jobs wait behind these."),
  );
}

function sharesPanel(secondsByOwner) {
  const shares = Object.entries(secondsByOwner)
    .filter(([, seconds]) => seconds >= 1)
    .sort(([, one], [, other]) => other - one);
  const total = shares.reduce((sum, [, seconds]) => sum + seconds, 0);
  const share = ([owner, seconds]) =>
    li(
      {},
      div(
        { class: "spread" },
        span({}, owner),
        span({ class: "quiet" }, `${percent(seconds / total)} · ${duration(seconds)}`),
      ),
      bar([{ amount: seconds, colour: "accent" }], total),
    );
  return section(
    { class: "panel" },
    heading("Recent share"),
    shares.length ? ul({ class: "stack tight" }, shares.map(share)) : nothing("Nobody has had the card lately."),
    p({ class: "quiet small" }, "Whoever has had the least goes next. Time counts half as much after a day."),
  );
}
