// One stage's thinned curves. While it runs, only its newest steps are fetched.

import { get, jobPath } from "../api.js";

export class Curves {
  /** By metric. */
  of = {};
  #asked = null;
  #step = 0;
  #width = 1;
  #wholeAt = 0;

  /** `range` may hold `first_step` and `last_step`. */
  async update(job, stage, metric, range) {
    const query = { stage: stage.name, metric, ...range };
    const same = this.#asked === JSON.stringify(query);
    if (same && (stage.step === this.#step || range.last_step <= this.#step)) return;
    const fetchCurves = (more) => get(jobPath(job.id, "/curves"), { ...query, ...more });
    // A resumed stage goes back, and one that has doubled its steps has twice the points that it needs.
    if (same && !range.last_step && this.#step < stage.step && stage.step < 2 * this.#wholeAt) {
      const first_step = this.#step - ((this.#step - 1) % this.#width);
      this.#join((await fetchCurves({ first_step, width: this.#width })).curves, first_step);
    } else {
      ({ curves: this.of, width: this.#width } = await fetchCurves());
      this.#wholeAt = stage.step;
    }
    this.#asked = JSON.stringify(query);
    this.#step = stage.step;
  }

  #join(newest, firstStep) {
    for (const [name, tail] of Object.entries(newest)) {
      const curve = (this.of[name] ??= {});
      const kept = curve.steps?.filter((step) => step < firstStep).length;
      for (const field in tail) curve[field] = [...(curve[field]?.slice(0, kept) ?? []), ...tail[field]];
    }
  }
}
