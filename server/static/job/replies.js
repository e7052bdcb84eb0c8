// What the model said at its first step, beside what it said at any later one.

import { getAll, jobPath } from "../api.js";
import { patch, tags } from "../dom.js";
import { count, number } from "../format.js";
import { heading } from "../parts/layout.js";
import { oneAtATime, showTrouble } from "../polling.js";

const { div, h3, input, p, section, span } = tags;

export const reply = (title, text, score) =>
  div(
    { class: "reply" },
    div({ class: "spread quiet small" }, span({}, title), Number.isFinite(score) && span({}, `score ${number(score)}`)),
    text.trim() ? p({ class: "said" }, text) : p({ class: "quiet" }, "(an empty reply)"),
  );

export class RepliesPanel {
  #columns = [div({ class: "stack tight" }), div({ class: "stack tight" })];
  #drawn = [null, null];
  #draw = oneAtATime(() => Promise.all([this.#drawColumn(0, 1), this.#drawColumn(1, this.#slider.valueAsNumber)]));
  #slider = input({
    type: "range",
    min: 1,
    max: 1,
    "aria-label": "The step whose replies are shown",
    oninput: () => this.#draw().catch((error) => showTrouble(error.message)),
  });
  element = section(
    { class: "panel", hidden: true },
    heading("Replies over training", this.#slider),
    div({ class: "halves" }, this.#columns),
  );

  async update(job, stage) {
    Object.assign(this, { job, stage });
    this.element.hidden = !("reply_tokens" in stage.metrics && stage.step > 0);
    if (this.element.hidden) return;
    const follows = this.#slider.value === this.#slider.max;
    this.#slider.max = stage.step;
    if (follows) this.#slider.value = stage.step;
    await this.#draw();
  }

  async #drawColumn(index, step) {
    if (this.#drawn[index] === step) return;
    const samples = await getAll(jobPath(this.job.id, "/samples"), { stage: this.stage.name, step });
    const exchange = (sample) =>
      div({ class: "exchange" }, p({ class: "prompt" }, sample.prompt), reply("Reply", sample.reply, sample.score));
    patch(this.#columns[index], h3({}, `Step ${count(step)}`), samples.map(exchange));
    this.#drawn[index] = step;
  }
}
