// The list of a job's stages, each with its settings.

import { fill, tags } from "../dom.js";
import { nothing } from "../parts/messages.js";
import { stagePurpose, stageTitle } from "../wording.js";
import { fieldsOf } from "./fields.js";
import { stageSchemas } from "./schema.js";
import { withData } from "./starts.js";

const { button, details, div, h3, li, ol, p, span, summary } = tags;

const OFTEN_SET = ["data", "reward", "steps", "learning_rate", "batch_size"];
const LAST_KINDS = ["evaluate", "merge"];

/** Draws `stages` in `box`, and changes them in place. `files` are those of the `datasets` that are on show. */
export function drawStages(box, form) {
  const { stages, schema, files, datasets, onChange } = form;
  const schemas = stageSchemas(schema);

  function rearrange(change, focus) {
    change();
    onChange();
    drawStages(box, form);
    (box.querySelectorAll("h3")[focus] ?? box.querySelector("button")).focus();
  }

  function add(kind) {
    const isBefore = (stage) => LAST_KINDS.indexOf(stage.kind) <= LAST_KINDS.indexOf(kind);
    const place = kind === "apply_delta" ? 0 : stages.findLastIndex(isBefore) + 1;
    rearrange(() => stages.splice(place, 0, withData({ kind }, schema, files)), place);
  }

  function card(stage, index) {
    const title = stageTitle(stage.kind);
    const raise = () => rearrange(() => stages.splice(index - 1, 2, stage, stages[index - 1]), index - 1);
    const remove = () => rearrange(() => stages.splice(index, 1), index);
    return li(
      { class: "stage-form" },
      div(
        { class: "spread" },
        h3({ tabindex: -1 }, span({ class: "quiet" }, `${index + 1}. `), title),
        div(
          { class: "actions" },
          index > 0 && button({ class: "plain", "aria-label": `Move ${title} up`, onclick: raise }, "Move up"),
          button({ class: "plain", "aria-label": `Remove ${title}`, onclick: remove }, "Remove"),
        ),
      ),
      p({ class: "purpose quiet small" }, stagePurpose(stage.kind)),
      settings(stage, schemas.get(stage.kind), datasets, onChange),
    );
  }

  fill(
    box,
    stages.length
      ? ol({ class: "stack" }, stages.map(card))
      : nothing("Add a file above, and stages that suit it appear here. Or pick your own."),
    div(
      { class: "actions" },
      [...schemas.keys()].map((kind) =>
        button({ title: stagePurpose(kind), onclick: () => add(kind) }, `+ ${stageTitle(kind)}`),
      ),
    ),
  );
}

function settings(stage, schema, datasets, onChange) {
  const names = Object.keys(schema.properties).filter((name) => name !== "kind");
  const needsOwnData = schema.required?.includes("data") || (stage.policy && "data" in schema.properties);
  const inView = (name) =>
    name in stage || schema.required?.includes(name) || (needsOwnData && OFTEN_SET.includes(name));
  const form = { datasets, dataKind: schema["x-data-kind"] };
  return foldedFields(names, inView, (some) => fieldsOf(stage, schema, some, onChange, form));
}

/** The fields that are in view, and the rest behind a fold. */
export function foldedFields(names, inView, fieldsFor) {
  const [shown, folded] = [names.filter(inView), names.filter((name) => !inView(name))];
  return [
    div({ class: "fields" }, fieldsFor(shown)),
    folded.length > 0 &&
      details({ class: "more" }, summary({}, "More settings"), div({ class: "fields" }, fieldsFor(folded))),
  ];
}
