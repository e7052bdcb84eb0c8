// The job in the form. It is kept with the browser's tab, so a reload or a look at another page loses nothing.

import { DATA_FIELDS, isRecord, stageSchemas } from "./schema.js";
import { stagesFor, withData } from "./starts.js";
import { fromYaml, toYaml } from "./yaml.js";

const KEPT = "onecard-draft";

const dataOf = (job) => job.stages.flatMap((stage) => DATA_FIELDS.flatMap((field) => stage[field] ?? []));

export class Draft {
  job = { stages: [] };
  /** The datasets on show. */
  files = [];
  /** Until the person has changed a stage, the stages follow from the files. */
  ownStages = false;

  /** From `job` if there is one, or else as it was left. */
  constructor(schema, datasets, job) {
    const { ids = [], ...start } = job
      ? { job, ids: dataOf(job), ownStages: true }
      : { ...JSON.parse(sessionStorage.getItem(KEPT)) };
    Object.assign(this, start, { schema, files: datasets.filter(({ id }) => ids.includes(id)) });
  }

  keep() {
    const { job, files, ownStages } = this;
    sessionStorage.setItem(KEPT, JSON.stringify({ job, ids: files.map(({ id }) => id), ownStages }));
  }

  discard() {
    sessionStorage.removeItem(KEPT);
  }

  get unusedFiles() {
    return this.files.filter(({ id }) => !dataOf(this.job).includes(id));
  }

  /** Either may be undefined, for a file that has come or gone. */
  swapFile(after, before) {
    this.files = this.files.filter(({ id }) => id !== before?.id && id !== after?.id).concat(after ?? []);
    if (before) this.#replaceData(before.id, after?.id);
    const stages = this.ownStages ? this.job.stages : stagesFor(this.files);
    this.job.stages = stages.map((stage) => withData(stage, this.schema, this.files));
  }

  #replaceData(before, after) {
    for (const stage of this.job.stages) {
      for (const field of DATA_FIELDS) {
        const ids = [stage[field] ?? []].flat().flatMap((id) => (id === before ? (after ?? []) : id));
        if (ids.length) stage[field] = ids.length > 1 ? ids : ids[0];
        else delete stage[field];
      }
    }
  }

  get yaml() {
    const { stages, ...settings } = this.job;
    return toYaml({ ...settings, stages });
  }

  /** The form can show any job whose stages it knows. All else that may be wrong is for the server to say. */
  readYaml(text) {
    const job = JSON.parse(JSON.stringify(fromYaml(text) ?? {})); // Stages that share an anchor stop being one object.
    const kinds = stageSchemas(this.schema);
    if (!isRecord(job) || !Array.isArray(job.stages)) throw new Error("A job has a model, and a list of stages.");
    if (!job.stages.every((stage) => kinds.has(stage?.kind))) {
      throw new Error(`Each stage needs a kind. Use one of: ${[...kinds.keys()].join(", ")}.`);
    }
    Object.assign(this, { job, ownStages: true });
  }
}
