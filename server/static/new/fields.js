// A form's controls, made from a JSON Schema. Each reports its value, or undefined for "use the default".
// They refuse nothing: what is wrong with a value is for the server to say.

import { fill, tags } from "../dom.js";
import { prose } from "../parts/messages.js";
import { dataKindWords } from "../wording.js";
import { DATA_FIELDS, isRecord, recordFor, shapesOf } from "./schema.js";
import { fromYaml, toYamlLine } from "./yaml.js";

const { button, div, fieldset, input, label, legend, option, p, select } = tags;

/** The ids of the page's lists of suggestions, by the field that each is for. */
export const SUGGESTIONS = { model: "models", base: "models", delta: "models", function: "functions", job: "jobs" };

let controls = 0;

/** Fields for these properties of a record, which they change in place. `form` has `datasets` and `dataKind`. */
export function fieldsOf(record, schema, names, onChange, form) {
  return names.map((name) => {
    const set = (value) => {
      if (value === undefined) delete record[name];
      else record[name] = value;
      onChange();
    };
    const required = schema.required?.includes(name);
    return field({ name, schema: schema.properties[name], value: record[name], required, set, form });
  });
}

function field(setting) {
  const id = `control-${++controls}`;
  const control = controlFor(setting);
  const { description } = setting.schema;
  const help = description && p({ id: `${id}-help`, class: "help" }, prose(description));
  control.setAttribute("aria-describedby", `${id}-help`);
  if (control.tagName === "DIV") return fieldset({ class: "field wide" }, legend({}, setting.name), control, help);
  control.id = id;
  return div({ class: "field" }, label({ for: id }, setting.name), control, help);
}

function controlFor(setting) {
  const shapes = shapesOf(setting.schema);
  const list = shapes.find((shape) => shape.type === "array");
  if (list) return listControl(setting, list.items);
  if (DATA_FIELDS.includes(setting.name)) return datasetControl(setting);
  if (shapes.every((shape) => shape.properties))
    return (shapes.length > 1 ? variantControl : recordControl)(setting, shapes);
  if (shapes[0].type === "object") return textControl(setting, parseMapping);
  const choices = shapes.length === 1 && (shapes[0].type === "boolean" ? [true, false] : shapes[0].enum);
  if (choices)
    return choiceControl(
      setting,
      choices.map((choice) => [choice, `${choice}`]),
    );
  return textControl(
    setting,
    shapes.some(({ type }) => type === "number" || type === "integer") ? parseNumber : String,
  );
}

function textControl({ name, schema, value, required, set }, parse) {
  const shown = (part) => (typeof part === "object" && part ? toYamlLine(part) : part);
  return input({
    value: shown(value),
    placeholder: shown(schema.default),
    list: SUGGESTIONS[name],
    "aria-required": required && "true",
    autocomplete: "off",
    autocapitalize: "off",
    spellcheck: "false",
    oninput: ({ target }) =>
      set(target.value.trim() ? parse(name === "added_tokens" ? target.value : target.value.trim()) : undefined),
  });
}

const parseNumber = (text) => (Number.isFinite(Number(text)) ? Number(text) : text);

function parseMapping(text) {
  try {
    return fromYaml(text);
  } catch {
    return text;
  }
}

/** Choices are pairs of a value and its words. */
function choiceControl({ schema, value = schema.default, set }, choices) {
  const offered = schema.default === undefined ? [[undefined, "Choose…"], ...choices] : [...choices];
  if (!offered.some(([choice]) => choice === value)) offered.push([value, `${value}`]);
  const onchange = ({ target }) => {
    const [choice] = offered[target.selectedIndex];
    set(choice === schema.default ? undefined : choice);
  };
  return select(
    { onchange },
    offered.map(([choice, words]) => option({ selected: choice === value }, words)),
  );
}

function datasetControl(setting) {
  const { datasets, dataKind } = setting.form;
  const serving = datasets.filter(({ kinds }) => kinds.includes(dataKind));
  const control = choiceControl(
    setting,
    serving.map(({ id, name, rows_by_kind }) => [id, `${name} (${rows_by_kind[dataKind]} rows)`]),
  );
  control.options[0].text = serving.length
    ? `Choose a file of ${dataKindWords(dataKind)}…`
    : `Add a file of ${dataKindWords(dataKind)} above`;
  return control;
}

function recordControl({ value, set, form }, [schema]) {
  const record = isRecord(value) ? value : {};
  const names = new Set([...(schema.required ?? []), ...Object.keys(schema.properties)]);
  const onChange = () => set(Object.keys(record).length ? record : undefined);
  return div({ class: "fields nested" }, fieldsOf(record, schema, [...names], onChange, form));
}

/** One of several records, each known by the field that it requires. */
function variantControl(setting, variants) {
  const given = (isRecord(setting.value) && recordFor(setting.value, variants)) || variants[0];
  const chosen = div({}, recordControl(setting, [given]));
  const onchange = ({ target }) => {
    fill(chosen, recordControl({ ...setting, value: undefined }, [variants[target.selectedIndex]]));
    setting.set(undefined);
  };
  const options = variants.map((variant) => option({ selected: variant === given }, `from a ${variant.required[0]}`));
  return div({ class: "stack tight" }, select({ "aria-label": `Kind of ${setting.name}`, onchange }, options), chosen);
}

function listControl(setting, itemSchema) {
  const { name, value, required, set } = setting;
  const items = [value ?? []].flat();
  if (required && !items.length) items.push(undefined);
  const box = div({ class: "list" });

  function report() {
    const given = items.filter((item) => item !== undefined);
    const mayBeBare = given.length === 1 && shapesOf(setting.schema).length > 1;
    set(mayBeBare ? given[0] : given.length ? given : undefined);
  }

  function row(item, index) {
    const setItem = (changed) => {
      items[index] = changed;
      report();
    };
    const control = controlFor({ ...setting, schema: itemSchema, value: item, set: setItem });
    if (control.tagName !== "DIV") control.ariaLabel = items.length > 1 ? `${name} ${index + 1}` : name;
    const remove = () => {
      items.splice(index, 1);
      report();
      draw();
      add.focus();
    };
    const removable = !required || items.length > 1;
    return div({ class: "item" }, control, removable && button({ class: "plain", onclick: remove }, "Remove"));
  }

  function addItem() {
    items.push(undefined);
    draw();
    add.previousSibling.querySelector("input, select").focus();
  }

  const add = button({ class: "plain add", "aria-label": `Add to ${name}`, onclick: addItem }, "+ Add");
  const draw = () => fill(box, items.map(row), add);
  draw();
  return box;
}
