// What a job's stages printed. It is fetched only while it is open.

import { getAll, jobPath } from "../api.js";
import { patch, tags } from "../dom.js";
import { oneAtATime, showTrouble } from "../polling.js";

const { details, pre, summary } = tags;

const LINES_KEPT = 2000;

export class LogPanel {
  #lines = [];
  #status = null;
  #text = pre({ class: "log", tabindex: 0 });
  #read = oneAtATime(() => this.#fetchAndDraw());
  element = details(
    { class: "panel", hidden: true, ontoggle: () => this.#read().catch((error) => showTrouble(error.message)) },
    summary({}, "Log"),
    this.#text,
  );

  constructor(jobId) {
    this.jobId = jobId;
  }

  update(job) {
    if (job.status === "failed" && this.#status !== "failed") this.element.open = true;
    this.#status = job.status;
    return this.#read();
  }

  async #fetchAndDraw() {
    if (!this.element.open) return;
    const newest = await getAll(jobPath(this.jobId, "/logs"), { after: this.#lines.at(-1)?.id });
    this.#lines = this.#lines.concat(newest).slice(-LINES_KEPT);
    const box = this.#text;
    const atEnd = box.scrollTop + box.clientHeight >= box.scrollHeight - 1;
    const words =
      this.#lines.map(({ stage, text }) => `${stage}  ${text}`).join("\n") || "Nothing has been printed yet.";
    patch(
      box,
      this.#lines.length === LINES_KEPT && `(The last lines. \`onecard logs ${this.jobId}\` has all.)\n`,
      words,
    );
    if (atEnd) box.scrollTop = box.scrollHeight;
  }
}
