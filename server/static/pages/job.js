// One job: what went wrong or what came of it, and then a close look at one of its stages.

import { get, getAll, jobPath } from "../api.js";
import { fill, patch, tags } from "../dom.js";
import { checkpointList } from "../job/checkpoints.js";
import { downloadList } from "../job/downloads.js";
import { lastEvaluation, warningsOf } from "../job/evaluation.js";
import { failure, jobHeader, success } from "../job/header.js";
import { LogPanel } from "../job/log.js";
import { StageView } from "../job/stage-view.js";
import { loadSchema, withoutDefaults } from "../new/schema.js";
import { toYaml } from "../new/yaml.js";
import { currentStage, outlook, stageSummary } from "../parts/job-summary.js";
import { heading } from "../parts/layout.js";
import { notice, prose } from "../parts/messages.js";
import { oneAtATime, repeat, showTrouble } from "../polling.js";

const { button, details, div, li, ol, p, pre, section, span, summary, ul } = tags;

export async function jobPage({ id, me, signal }) {
  const [job, schema] = await Promise.all([get(jobPath(id)), loadSchema()]);
  const page = new JobPage(job, me, schema, signal);
  repeat(signal, page.refresh); // The top of the page does not wait for a long run's charts.
  return page.element;
}

class JobPage {
  refresh = oneAtATime(() => this.#fetchAndDraw());

  #top = div({ class: "stack" });
  #refusal = div({});
  #stageArea = div({});
  #bottom = div({ class: "stack" });
  #events = [];
  #stageViews = new Map();
  #pickedStage = null;
  #drawn = null;

  constructor(job, me, schema, signal) {
    Object.assign(this, { id: job.id, me, schema, signal, log: new LogPanel(job.id) });
    this.element = div({ class: "stack" }, this.#refusal, this.#top, this.#stageArea, this.#bottom, this.log.element);
    this.#drawTop(job, mostTelling(job));
  }

  async #fetchAndDraw() {
    const job = await get(jobPath(this.id));
    const stage = job.stages.find(({ name }) => name === this.#pickedStage) ?? mostTelling(job);
    const state = JSON.stringify([job, stage.name]);
    if (job.finished_at && state === this.#drawn) return;
    this.#drawTop(job, stage);
    this.log.element.hidden = !job.spec;
    if (!job.spec) {
      const remedy = `Its charts, replies and files are private. Ask ${job.owner} to run \`onecard share ${job.id}\`.`;
      return fill(this.#stageArea, notice("info", prose(remedy)));
    }
    // Checkpoints move the cursor on, so that the server need not look through all the steps since the last note.
    const since = { type: ["note", "checkpoint"], after: this.#events.at(-1)?.id };
    this.#events.push(...(await getAll(jobPath(job.id, "/events"), since)));
    const notes = withoutRepeats(this.#events.filter((event) => event.type === "note"));
    const shownAbove = warningsOf(stage, notes);
    await Promise.all([
      this.#viewOf(stage).update(job, stage, notes),
      this.#drawBottom(
        job,
        notes.filter((note) => !shownAbove.includes(note)),
      ),
      this.log.update(job),
    ]);
    this.#drawn = state;
  }

  #drawTop(job, shown) {
    const steer = (this.me.admin || this.me.name === job.owner) && ((sending) => this.#steer(sending));
    const pick = ({ name }) => {
      this.#pickedStage = name;
      this.refresh().catch((error) => showTrouble(error.message));
    };
    const tab = (stage) =>
      li(
        {},
        button(
          { class: "stage", "aria-pressed": `${stage === shown}`, onclick: () => pick(stage) },
          stageSummary(stage),
        ),
      );
    patch(
      this.#top,
      jobHeader(job, steer),
      div(
        {},
        job.status === "failed" && job.spec && failure(job),
        job.status === "succeeded" && job.spec && success(job),
      ),
      ol({ class: "stages", "aria-label": "Stages" }, job.stages.map(tab)),
      outlook(job) && p({}, outlook(job)),
    );
  }

  async #steer(sending) {
    try {
      await sending;
      fill(this.#refusal);
      await this.refresh();
    } catch (error) {
      fill(this.#refusal, notice("error", error.message));
    }
  }

  #viewOf(stage) {
    if (!this.#stageViews.has(stage.name)) this.#stageViews.set(stage.name, new StageView(stage, this.signal));
    const view = this.#stageViews.get(stage.name);
    if (!view.element.parentNode) fill(this.#stageArea, view.element);
    return view;
  }

  async #drawBottom(job, notes) {
    const [artifacts, checkpoints] = await Promise.all([
      getAll(jobPath(job.id, "/artifacts"), {}, "path"),
      getAll(jobPath(job.id, "/checkpoints")),
    ]);
    patch(
      this.#bottom,
      section({ class: "panel" }, notes.length > 0 && [heading("Notes"), ul({ class: "notes" }, notes.map(noteLine))]),
      section({ class: "panel" }, heading("Downloads"), downloadList(job, artifacts)),
      section(
        { class: "panel" },
        checkpoints.length > 0 && !job.trial && [heading("Checkpoints"), checkpointList(job, checkpoints)],
      ),
      details({ class: "panel" }, summary({}, "Settings"), pre({}, toYaml(withoutDefaults(job.spec, this.schema)))),
    );
  }
}

/** The stage at work, or else the verdict, or else the last that has trained. */
function mostTelling(job) {
  const trained = job.stages.findLast((stage) => "loss" in stage.metrics);
  const current = currentStage(job);
  if (current && !["evaluate", "merge"].includes(current.kind)) return current;
  return lastEvaluation(job) ?? trained ?? job.stages[0];
}

/** A stage may say again what the check at submission said of it. */
function withoutRepeats(notes) {
  const repeats = ({ stage, message }, early) =>
    stage && !early.stage && early.message.startsWith(`Stage ${parseInt(stage)} `) && early.message.endsWith(message);
  return notes.filter((early) => !notes.some((later) => repeats(later, early)));
}

const noteLine = ({ stage, level, message }) =>
  li({ class: level }, span({ class: "quiet" }, stage ?? "job"), span({}, message));
