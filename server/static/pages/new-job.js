// From a file to a queued job. The form and the YAML are two views of one draft.

import { get, getAll, jobPath, post } from "../api.js";
import { fill, tags } from "../dom.js";
import { Draft } from "../new/draft.js";
import { SUGGESTIONS, fieldsOf } from "../new/fields.js";
import { filePicker } from "../new/files.js";
import { Fit, lackOf } from "../new/fit.js";
import { loadSchema } from "../new/schema.js";
import { drawStages, foldedFields } from "../new/stages.js";
import { copyOf, fromCheckpoint } from "../new/starts.js";
import { heading } from "../parts/layout.js";
import { deadEnd, notice, prose } from "../parts/messages.js";
import { jobTitle } from "../wording.js";

const { aside, button, datalist, div, h1, option, p, section, span, textarea } = tags;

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
  signal.throwIfAborted();
  if (source && !source.spec) {
    return deadEnd(`${source.id} belongs to ${source.owner}, who has not shared it with you.`);
  }
  if (source) history.replaceState(null, "", "#/new"); // So that a reload keeps the changes.
  const draft = new Draft(schema, datasets, source && startFrom(source, query, schema));
  const trained = jobs.data.filter(({ status, spec }) => status === "succeeded" && spec);
  const models = new Set([...trained.map(({ model }) => model), ...folders.map(({ name }) => name), ...STARTER_MODELS]);
  const { element } = new NewJobPage(draft, schema, datasets, [...models], signal);
  const suggest = (field, items, optionOf) => element.append(datalist({ id: SUGGESTIONS[field] }, items.map(optionOf)));
  suggest("model", [...models], (value) => option({ value }));
  suggest("job", trained, (job) => option({ value: job.id }, jobTitle(job)));
  // The first listing imports every reward function, which is not worth waiting for.
  getAll("v1/rewards", {}, "name").then((offers) => {
    const usable = offers.filter(({ error }) => !error);
    suggest("function", usable, ({ name, summary }) => option({ value: name }, summary));
  });
  return element;
}

function startFrom(source, query, schema) {
  const checkpoint = { stage: Number(query.get("stage")), step: Number(query.get("step")), use: query.get("use") };
  return checkpoint.use ? fromCheckpoint(source, schema, checkpoint) : copyOf(source, schema);
}

class NewJobPage {
  #settings = div({ class: "stack tight" });
  #stages = div({ class: "stack" });
  #unused = div({});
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
    const picker = filePicker(draft.files, (after, before) => this.#swapFile(after, before), signal);
    this.element = div(
      { class: "stack" },
      div(
        { class: "spread" },
        h1({}, "New job"),
        button({ class: "plain", onclick: () => this.#startOver() }, "Start over"),
      ),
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
            this.#unused,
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
    const { job, files, schema } = this.draft;
    const others = this.datasets.filter(({ id }) => !files.some((file) => file.id === id));
    drawStages(this.#stages, { stages: job.stages, schema, files, datasets: [...files, ...others], onChange });
  }

  #swapFile(after, before) {
    this.draft.swapFile(after, before);
    this.#drawStages();
    this.#changed();
  }

  #startOver() {
    this.draft.discard();
    location.reload();
  }

  #readYaml() {
    try {
      this.draft.readYaml(this.#yaml.value);
    } catch (error) {
      fill(this.#yamlFault, notice("error", error.message));
      return this.#allowStart(false);
    }
    this.#drawForm();
    this.#changed({ inYaml: true });
  }

  #changed({ inYaml = false } = {}) {
    if (!inYaml) this.#yaml.value = this.draft.yaml;
    this.#yaml.rows = this.#yaml.value.split("\n").length + 1;
    this.draft.keep();
    const unused = this.draft.unusedFiles.map(({ name }) => name).join(", ");
    fill(
      this.#unused,
      unused !== "" && notice("warning", `No stage reads ${unused}. Add one, or pick it as a stage's data.`),
    );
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
      if (!trial) this.draft.discard();
      if (!this.signal.aborted) location.hash = `#/jobs/${id}`;
    } catch (error) {
      fill(this.#refusal, notice("error", error.message));
      this.submitting = false;
      this.#allowStart(true);
    }
  }
}
