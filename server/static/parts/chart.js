// One metric over steps. A line is the mean of each point's steps, and its band reaches to their extremes.

import { tags } from "../dom.js";
import { count, number, tick } from "../format.js";
import uPlot from "../vendor/uplot/uPlot.esm.js";

const { div, figcaption, figure } = tags;

const HEIGHT = 190;
const BAND_OPACITY = "22";
const EDGE_OPACITY = "55";
const FEW_POINTS = 12;
const WHOLE_STEPS = [...Array(8).keys()].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));

const cssValue = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

export class Chart {
  #area = div({ role: "img" });
  #plot = null;
  #shape = null;

  /** `onZoom` gets the first and last step of a stretch that the reader drags over. */
  constructor(title, onZoom, signal) {
    this.title = title;
    this.onZoom = onZoom;
    this.element = figure({ class: "chart" }, figcaption({}, title), this.#area);
    const sizes = new ResizeObserver(() => this.#plot?.setSize(this.#size()));
    sizes.observe(this.#area);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#plot?.redraw(), { signal });
    signal.addEventListener("abort", () => {
      sizes.disconnect();
      this.#plot?.destroy();
      this.#plot = null;
    });
  }

  /** Lines are `{ label, colour, curve }`, with a curve as the API gives it. */
  draw(lines) {
    const data = uPlot.join(lines.map(({ curve }) => [curve.steps, curve.mean, curve.high, curve.low]));
    const shape = JSON.stringify(lines.map(({ label, colour, curve }) => [label, colour, isSparse(curve)]));
    this.#area.ariaLabel = `${this.title}. ${lines.map(inWords).join(" ")}`;
    if (shape === this.#shape) return this.#plot?.setData(data);
    this.#plot?.destroy();
    this.#plot = new uPlot(this.#options(lines), data, this.#area);
    this.#shape = shape;
  }

  #size() {
    return { width: this.#area.clientWidth, height: HEIGHT };
  }

  #options(lines) {
    const rule = { stroke: () => cssValue("line"), width: 1 };
    const axis = { stroke: () => cssValue("quiet"), font: `12px ${cssValue("font")}`, ticks: { show: false } };
    const values = (_, ticks) => ticks.map(tick);
    return {
      ...this.#size(),
      padding: [8, 14, 0, 0],
      scales: { x: { time: false, range: (_, min, max) => [Math.min(min, max - 1), max] } },
      axes: [
        { ...axis, values, size: 26, incrs: WHOLE_STEPS, grid: { show: false } },
        { ...axis, values, size: 52, grid: rule },
      ],
      series: [
        { label: "step", value: (_, step) => (step === null ? "latest" : count(step)) },
        ...lines.flatMap(seriesOf),
      ],
      bands: lines.map(({ colour }, index) => ({
        series: [3 * index + 2, 3 * index + 3],
        fill: () => cssValue(colour) + BAND_OPACITY,
      })),
      legend: { markers: { width: 0, fill: (_, index) => `var(--${lines[Math.floor((index - 1) / 3)].colour})` } },
      cursor: { y: false, points: { show: false }, drag: { setScale: false } },
      hooks: { setSelect: [(plot) => this.#zoom(plot)] },
    };
  }

  #zoom(plot) {
    const { left, width } = plot.select;
    const [first, last] = [left, left + width].map((position) => Math.round(plot.posToVal(position, "x")));
    plot.setSelect({ width: 0, height: 0 }, false);
    if (last > Math.max(first, 1)) this.onZoom(Math.max(first, 1), last);
  }
}

const isSparse = (curve) => curve.steps.length <= FEW_POINTS;

function seriesOf({ label, colour, curve }) {
  const stroke = () => cssValue(colour);
  const points = { show: isSparse(curve), size: 5, stroke, fill: stroke };
  // A spike is narrower than a pixel, so the band alone would not show it.
  const faint = () => cssValue(colour) + EDGE_OPACITY;
  const edge = { class: "band-edge", stroke: faint, width: 1, spanGaps: true, points: { show: false } };
  return [{ label, stroke, points, width: 1.5, spanGaps: true, value: readout }, { ...edge }, { ...edge }];
}

/** The value under the pointer, or else the latest. */
const readout = (plot, value, series, pointed) => {
  const shown = pointed === null ? plot.data[series].findLast(Number.isFinite) : value;
  return Number.isFinite(shown) ? number(shown) : "–";
};

const inWords = ({ label, curve: { steps, mean } }) =>
  `${label}: ${number(mean[0])} at step ${count(steps[0])}, ${number(mean.at(-1))} at step ${count(steps.at(-1))}.`;
