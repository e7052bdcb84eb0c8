// From a file to a queued job. The form and the YAML are two views of one draft.

import { get, getAll, jobPath, post } from "../api.js";
import { fill, tags } from "../dom.js";
import { SUGGESTIONS, fieldsOf } from "../new/fields.js";
import { filePicker } from "../new/files.js";
import { Fit, lackOf } from "../new/fit.js";
import { isRecord, loadSchema, stageSchemas } from "../new/schema.js";
import { drawStages, foldedFields } from "../new/stages.js";
import { copyOf, fromCheckpoint, stagesFor, withData } from "../new/starts.js";
import { fromYaml, toYaml } from "../new/yaml.js";
import { heading } from "../parts/layout.js";
import { deadEnd, notice, prose } from "../parts/messages.js";
import { jobTitle } from "../wording.js";

const { aside, button, datalist, div, h1, option, p, section, span, textarea } = tags;

const DRAFT = "onecard-draft";
const STARTER_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen2.5-1.5B-Instruct", "lmsys/vicuna-7b-v1.5"];
const MODELS_OFFERED = 5;

export async function newJobPage({ signal, query }) {
  const [schema, datasets, folders, jobs, source] = await Promise.all([
    loadSchema(),
    getAll("v1/datasets"),
    getAll("v1/models", {}, "name"),
    get("v1/jobs"),
    query.has("copy") && get(jobPath(query.get("copy"))),
  ]);
  if (source && !source.spec)
    return deadEnd(`${source.id} belongs to ${source.owner}, who has not shared it with you.`);
  const trained = jobs.data.filter(({ status, spec }) => status === "succeeded" && spec);
  const models = new Set([...trained.map(({ model }) => model), ...folders.map(({ name }) => name), ...STARTER_MODELS]);
  const page = new NewJobPage(firstDraft(source, query, schema), schema, datasets, [...models], signal);
  const [modelList, jobList, functionList] = ["model", "job", "function"].map((name) =>
    datalist({ id: SUGGESTIONS[name] }),
  );
  fill(
    modelList,
    [...models].map((value) => option({ value })),
  );
  fill(
    jobList,
    trained.map((job) => option({ value: job.id }, jobTitle(job))),
  );
  // The first listing imports every reward function, which is not worth waiting for.
  getAll("v1/rewards", {}, "name").then((offers) =>
    fill(
      functionList,
      offers.filter(({ error }) => !error).map(({ name, summary }) => option({ value: name }, summary)),
    ),
  );
  return [page.element, modelList, jobList, functionList];
}

/** A draft is the job, the ids of the files on show, and whether the stages are the person's own choice. */
function firstDraft(source, query, schema) {
  if (!source) return JSON.parse(sessionStorage.getItem(DRAFT)) ?? { job: { stages: [] }, files: [], ownStages: false };
  const checkpoint = { stage: Number(query.get("stage")), step: Number(query.get("step")), use: query.get("use") };
  const job = checkpoint.use ? fromCheckpoint(source, schema, checkpoint) : copyOf(source, schema);
  history.replaceState(null, "", "#/new"); // So that a reload keeps the changes.
  return { job, files: [...new Set(job.stages.flatMap((stage) => stage.data ?? []))], ownStages: true };
}

class NewJobPage {
  #settings = div({ class: "stack tight" });
  #stages = div({ class: "stack" });
  #refusal = div({});
  #yamlFault = div({});
  #yaml = textarea({
    "aria-label": "The job as YAML",
    spellcheck: "false",
    wrap: "off",
    oninput: () => this.#readYaml(),
  });
  #starters = [
    button({ class: "primary", onclick: () => this.#submit(false) }, "Start the job"),
    button({ title: "Runs a few steps of every stage", onclick: () => this.#submit(true) }, "Try a few steps"),
  ];

  constructor(draft, schema, datasets, models, signal) {
    Object.assign(this, { draft, schema, datasets, models, signal, fit: new Fit(signal) });
    draft.files = draft.files.filter((id) => datasets.some((dataset) => dataset.id === id));
    const picker = filePicker(this.#files, (after, before) => this.#swapFile(after, before), signal);
    this.element = div(
      { class: "stack" },
      div({ class: "spread" }, h1({}, "New job"), button({ class: "plain", onclick: startOver }, "Start over")),
      div(
        { class: "with-aside" },
        div(
          { class: "stack" },
          section({ class: "panel" }, heading("Data"), picker),
          section({ class: "panel" }, heading("Model, and a name for the job"), this.#settings),
          section({ class: "panel" }, heading("Stages"), this.#stages),
        ),
        aside(
          { class: "stack" },
          section(
            { class: "panel" },
            heading("Fit and time"),
            this.fit.element,
            div({ class: "actions" }, this.#starters),
            this.#refusal,
          ),
          section(
            { class: "panel" },
            heading("As YAML"),
            this.#yaml,
            this.#yamlFault,
            p({ class: "quiet small" }, prose("Edit it here, or save it for `onecard submit`.")),
          ),
        ),
      ),
    );
    this.#drawForm();
    this.#changed();
  }

  get #files() {
    return this.draft.files.map((id) => this.datasets.find((dataset) => dataset.id === id));
  }

  #drawForm() {
    const { job } = this.draft;
    const onChange = () => this.#changed();
    const names = Object.keys(this.schema.properties).filter((name) => name !== "stages" && name !== "model");
    const inView = (name) => ["name", "model"].includes(name) || name in job;
    const [shown, folded] = foldedFields(["model", ...names], inView, (some) =>
      fieldsOf(job, this.schema, some, onChange, {}),
    );
    const pick = (model) => () => {
      shown.querySelector("input").value = job.model = model;
      onChange();
    };
    const offers = this.models
      .slice(0, MODELS_OFFERED)
      .map((model) => button({ class: "chip", onclick: pick(model) }, model));
    fill(
      this.#settings,
      shown,
      div({ class: "actions" }, span({ class: "quiet small" }, "For instance"), offers),
      folded,
    );
    this.#drawStages();
  }

  #drawStages() {
    const onChange = () => {
      this.draft.ownStages = true;
      this.#changed();
    };
    const datasets = [...new Set([...this.#files, ...this.datasets])];
    drawStages(this.#stages, {
      stages: this.draft.job.stages,
      schema: this.schema,
      files: this.#files,
      datasets,
      onChange,
    });
  }

  #swapFile(after, before) {
    const { draft } = this;
    if (after && !this.datasets.some(({ id }) => id === after.id)) this.datasets.unshift(after);
    draft.files = [...new Set([...draft.files.filter((id) => id !== before?.id), ...(after ? [after.id] : [])])];
    replaceData(draft.job.stages, before?.id, after?.id);
    const stages = draft.ownStages ? draft.job.stages : stagesFor(this.#files);
    draft.job.stages = stages.map((stage) => withData(stage, this.schema, this.#files));
    this.#drawStages();
    this.#changed();
  }

  #readYaml() {
    try {
      this.draft.job = editable(fromYaml(this.#yaml.value), this.schema);
    } catch (error) {
      fill(this.#yamlFault, notice("error", error.message));
      return this.#allowStart(false);
    }
    this.draft.ownStages = true;
    this.#drawForm();
    this.#changed({ inYaml: true });
  }

  #changed({ inYaml = false } = {}) {
    const { stages, ...settings } = this.draft.job;
    if (!inYaml) this.#yaml.value = toYaml({ ...settings, stages });
    this.#yaml.rows = this.#yaml.value.split("\n").length + 1;
    sessionStorage.setItem(DRAFT, JSON.stringify(this.draft));
    fill(this.#yamlFault);
    fill(this.#refusal);
    this.#allowStart(!lackOf(this.draft.job));
    this.fit.follow(this.draft.job);
  }

  #allowStart(allowed) {
    for (const starter of this.#starters) starter.disabled = !allowed || this.submitting;
  }

  async #submit(trial) {
    this.submitting = true;
    this.#allowStart(false);
    fill(this.#refusal, notice("info", "Checking the job against its model and data. This takes some seconds."));
    try {
      const { id } = await post("v1/jobs", this.draft.job, { trial });
      if (!trial) sessionStorage.removeItem(DRAFT);
      if (!this.signal.aborted) location.hash = `#/jobs/${id}`;
    } catch (error) {
      fill(this.#refusal, notice("error", error.message));
      this.submitting = false;
      this.#allowStart(true);
    }
  }
}

function startOver() {
  sessionStorage.removeItem(DRAFT);
  location.reload();
}

function replaceData(stages, before, after) {
  for (const stage of stages) {
    for (const field of ["data", "eval_data"].filter((each) => before && [stage[each]].flat().includes(before))) {
      const ids = [stage[field]].flat().flatMap((id) => (id === before ? (after ?? []) : id));
      if (ids.length) stage[field] = ids.length > 1 ? ids : ids[0];
      else delete stage[field];
    }
  }
}

/** The form can show any job whose stages it knows. All else that may be wrong is for the server to say. */
function editable(given, schema) {
  const job = JSON.parse(JSON.stringify(given ?? {})); // Stages that share an anchor stop being one object.
  const kinds = stageSchemas(schema);
  if (!isRecord(job) || !Array.isArray(job.stages)) throw new Error("A job has a model, and a list of stages.");
  if (!job.stages.every((stage) => kinds.has(stage?.kind))) {
    throw new Error(`Each stage needs a kind. Use one of: ${[...kinds.keys()].join(", ")}.`);
  }
  return job;
}
