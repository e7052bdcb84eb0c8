// What a job is, read from the server's OpenAPI document. The dashboard holds no copy of it.

import { get } from "../api.js";

/** The fields of a stage that name datasets. */
export const DATA_FIELDS = ["data", "eval_data"];

let schema = null;

/** The job's JSON Schema, with every reference followed. */
export async function loadSchema() {
  if (!schema) {
    const { paths, components } = await get("openapi.json");
    schema = resolved(paths["/v1/jobs"].post.requestBody.content["application/json"].schema, components.schemas);
  }
  return schema;
}

function resolved(part, named) {
  if (Array.isArray(part)) return part.map((each) => resolved(each, named));
  if (!isRecord(part)) return part;
  const { $ref, ...own } = part;
  const whole = { ...named[$ref?.split("/").at(-1)], ...own };
  return Object.fromEntries(Object.entries(whole).map(([key, value]) => [key, resolved(value, named)]));
}

export const isRecord = (value) => value?.constructor === Object;

export const stageSchemas = (job) =>
  new Map(job.properties.stages.items.oneOf.map((stage) => [stage.properties.kind.const, stage]));

/** The shapes that a value may take, other than null. */
export const shapesOf = (schema) =>
  (schema.anyOf ?? schema.oneOf)?.flatMap(shapesOf) ?? (schema.type === "null" ? [] : [schema]);

/** Of several records' schemas, the one that describes this value. */
export const recordFor = (value, records) =>
  records.find(({ properties, required = [] }) =>
    properties.kind ? properties.kind.const === value.kind : required.every((name) => name in value),
  );

/** A job as a person would write it: without what goes without saying, and with no list of one. */
export function withoutDefaults(value, schema) {
  const shapes = shapesOf(schema);
  if (Array.isArray(value)) {
    const items = value.map((item) => withoutDefaults(item, shapes.find((shape) => shape.items)?.items ?? {}));
    return items.length === 1 && shapes.length > 1 ? items[0] : items;
  }
  const record =
    isRecord(value) &&
    recordFor(
      value,
      shapes.filter((shape) => shape.properties),
    );
  if (!record) return value;
  const isSaid = ([name, part]) =>
    name === "kind" || (part !== null && JSON.stringify(part) !== JSON.stringify(record.properties[name].default));
  const said = Object.entries(value).filter(isSaid);
  return Object.fromEntries(said.map(([name, part]) => [name, withoutDefaults(part, record.properties[name])]));
}
