// The charts of one run or of several: the headline metrics, and any other that the reader picks.

import { fill, patch, tags } from "../dom.js";
import { oneAtATime, showTrouble } from "../polling.js";
import { HEADLINES, metricTitle } from "../wording.js";
import { Chart } from "./chart.js";
import { Curves } from "./curves.js";
import { heading, seriesColour } from "./layout.js";
import { nothing } from "./messages.js";

const { button, div, option, section, select } = tags;

const HELD_OUT = "eval_";
const PEAK = /_peak_bytes$/;

export class ChartBoard {
  #runs = [];
  #range = {};
  #curves = new Map();
  #charts = new Map();
  #tiles = div({ class: "charts" }, nothing("Loading…"));
  #other = select({ hidden: true, "aria-label": "Another metric", onchange: () => this.#change(this.#range) });
  #zoomOut = button({ hidden: true, onclick: () => this.#change({}) }, "Show all steps");
  #refresh = oneAtATime(() => this.#fetchAndDraw());

  constructor(title, signal) {
    this.signal = signal;
    this.element = section({ class: "panel" }, heading(title, this.#zoomOut, this.#other), this.#tiles);
  }

  /** Runs are `{ job, stage }`, and where there are several to tell apart, a `label` and a `colour`. */
  update(runs) {
    this.#runs = runs;
    return this.#refresh();
  }

  curvesOf({ job, stage }) {
    const key = `${job.id} ${stage.name}`;
    if (!this.#curves.has(key)) this.#curves.set(key, new Curves());
    return this.#curves.get(key);
  }

  #change(range) {
    this.#range = range;
    this.#zoomOut.hidden = !range.last_step;
    this.#refresh().catch((error) => showTrouble(error.message));
  }

  async #fetchAndDraw() {
    const runs = this.#runs;
    const known = [...new Set(runs.flatMap(({ stage }) => Object.keys(stage.metrics)))].sort();
    const others = known.filter((name) => !HEADLINES.includes(name) && !name.startsWith(HELD_OUT));
    patch(
      this.#other,
      option({ value: "" }, "Another metric"),
      others.map((name) => option({ value: name }, name)),
    );
    this.#other.hidden = others.length === 0;
    const shown = [...HEADLINES, this.#other.value].filter((name) => known.includes(name));
    const wanted = [...shown, ...shown.map((name) => HELD_OUT + name), ...known.filter((name) => PEAK.test(name))];
    if (wanted.length) {
      await Promise.all(runs.map((run) => this.curvesOf(run).update(run.job, run.stage, wanted, this.#range)));
    }
    if (!this.signal.aborted) this.#draw(shown.map((name) => [name, runs.flatMap((run) => this.#lines(run, name))]));
  }

  #lines(run, name) {
    const curves = this.curvesOf(run).of;
    const lines = [{ label: run.label ?? "training", colour: run.colour ?? seriesColour(0), curve: curves[name] }];
    if (!run.label) lines.push({ label: "held out", colour: seriesColour(1), curve: curves[HELD_OUT + name] });
    return lines.filter((line) => line.curve);
  }

  #draw(metrics) {
    const drawn = metrics.filter(([, lines]) => lines.length).map(([name, lines]) => [this.#chart(name), lines]);
    const tiles = drawn.map(([chart]) => chart.element);
    if (!tiles.length) fill(this.#tiles, nothing("The charts begin with the first step."));
    else if (tiles.length !== this.#tiles.children.length || tiles.some((tile) => !tile.parentNode))
      fill(this.#tiles, tiles);
    for (const [chart, lines] of drawn) chart.draw(lines);
  }

  #chart(name) {
    const zoom = (first_step, last_step) => this.#change({ first_step, last_step });
    if (!this.#charts.has(name)) this.#charts.set(name, new Chart(metricTitle(name), zoom, this.signal));
    return this.#charts.get(name);
  }
}
