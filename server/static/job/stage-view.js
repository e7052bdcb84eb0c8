// One stage of a job: its evaluation or its charts, its replies and its memory.

import { get, jobPath } from "../api.js";
import { patch, tags } from "../dom.js";
import { ChartBoard } from "../parts/chart-board.js";
import { stageTitle } from "../wording.js";
import { EvaluationPanel } from "./evaluation.js";
import { memoryReport } from "./memory.js";
import { RepliesPanel } from "./replies.js";

const { div, section } = tags;

export class StageView {
  #evaluation = new EvaluationPanel();
  #replies = new RepliesPanel();
  #memory = section({ class: "panel" });
  #planned = { when: null, plan: null };

  constructor(stage, signal) {
    this.board = new ChartBoard(stageTitle(stage.kind), signal);
    this.board.element.hidden = ["evaluate", "merge", "apply_delta"].includes(stage.kind);
    this.element = div(
      { class: "stack" },
      this.#evaluation.element,
      this.board.element,
      this.#replies.element,
      this.#memory,
    );
  }

  async update(job, stage, notes) {
    const run = { job, stage };
    await Promise.all([
      this.#evaluation.update(job, stage, notes),
      this.board.update([run]),
      this.#replies.update(job, stage),
      this.#fetchPlan(job, stage),
    ]);
    patch(this.#memory, memoryReport(this.#planned.plan, stage.metrics, this.board.curvesOf(run).of));
  }

  /** A stage is planned anew each time that it gets the card. */
  async #fetchPlan(job, stage) {
    const when = `${stage.status} ${stage.step > 0} ${stage.crashes}`;
    if (when === this.#planned.when) return;
    this.#planned = { when, plan: await get(jobPath(job.id, "/plan"), { stage: stage.name }) };
  }
}
