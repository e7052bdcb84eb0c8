// Taking a person's files, and showing how each was read.

import { upload } from "../api.js";
import { fill, tags } from "../dom.js";
import { count, plural, size } from "../format.js";
import { notice } from "../parts/messages.js";
import { dataKindWords } from "../wording.js";
import { purposeOf } from "./starts.js";

const { button, code, details, div, form, h3, input, label, li, p, progress, span, strong, summary, ul } = tags;

const COLUMN_QUESTIONS = {
  prompt: "The request",
  response: "The reply",
  chosen: "The better reply",
  rejected: "The worse reply",
};
const SKIPS_SHOWN = 10;

/** `onRead(after, before)` tells that a dataset has come, gone, or taken another's place. */
export function filePicker(datasets, onRead, signal) {
  const cards = div(
    { class: "stack" },
    datasets.map((dataset) => fileCard({ dataset }, onRead)),
  );
  const take = (files) => cards.append(...[...files].map((file) => fileCard({ file }, onRead)));
  const onchange = ({ target }) => {
    take(target.files);
    target.value = "";
  };
  const zone = label(
    { class: "drop" },
    input({ type: "file", multiple: true, onchange }),
    strong({}, "Drop files here, or choose them"),
    span(
      { class: "quiet small" },
      "JSON lines, JSON, CSV, Excel, Parquet or plain text. For instance, with the columns",
    ),
    span({ class: "quiet small" }, code({}, "prompt, response"), " or ", code({}, "prompt, chosen, rejected")),
  );
  // Anywhere on the page: a file that missed the zone would otherwise open in place of the form.
  for (const type of ["dragover", "dragleave", "drop"]) {
    const listener = (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      zone.classList.toggle("hovered", type === "dragover");
      if (type === "drop") take(event.dataTransfer.files);
    };
    addEventListener(type, listener, { signal });
  }
  return [zone, cards];
}

function fileCard({ file, dataset }, onRead) {
  const body = div({ class: "stack tight" });
  const remove = button({ class: "plain", "aria-label": `Remove ${(file ?? dataset).name}` }, "Remove");
  const title = h3({}, (file ?? dataset).name, span({ class: "quiet small" }, ` ${size(file?.size ?? dataset.bytes)}`));
  const card = div({ class: "file stack tight" }, div({ class: "spread" }, title, remove), body);

  function become(next) {
    const before = dataset;
    dataset = next;
    if (next || before) onRead(next, before);
  }

  async function read(columns) {
    const [meter, words] = [progress({ "aria-label": "Upload" }), p({ class: "quiet small" }, "Uploading…")];
    const onProgress = (share) => {
      meter.value = share;
      if (share === 1) words.textContent = "Reading it…";
    };
    fill(body, meter, words);
    try {
      const answer = await upload(file, columns, onProgress);
      if (!card.isConnected) return;
      fill(body, reading(answer), columnForm(columns, read, false));
      become(answer);
    } catch (error) {
      fill(body, notice("error", error.message), columnForm(columns, read, true));
      become(undefined);
    }
  }

  remove.onclick = () => {
    card.remove();
    become(undefined);
  };
  if (file) read({});
  else fill(body, reading(dataset));
  return card;
}

function reading(dataset) {
  const { rows, skipped, preview } = dataset;
  const [first, ...others] = preview;
  const skip = ({ line, reason }) => li({}, `Line ${count(line)}: ${reason}`);
  return [
    p({}, `${plural(rows, "row")}, read as ${dataKindWords(purposeOf(dataset))}.`),
    skipped.count > 0 &&
      notice(
        "warning",
        `${plural(skipped.count, "row")} will be skipped.`,
        ul({ class: "small" }, skipped.reasons.slice(0, SKIPS_SHOWN).map(skip)),
      ),
    previewRow(first),
    first.unused_columns && p({ class: "quiet small" }, `Not trained on: ${first.unused_columns.join(", ")}.`),
    others.length > 0 &&
      details({ class: "more" }, summary({}, "More rows"), div({ class: "stack tight" }, others.map(previewRow))),
  ];
}

function previewRow({ messages, prompt, text, chosen, rejected }) {
  const turns = (messages ?? prompt ?? []).map(({ role, content }) => [role, content]);
  const parts = [...turns, ["text", text], ["better", chosen], ["worse", rejected]];
  const part = ([name, content]) =>
    content !== undefined && [span({ class: "quiet small" }, name), p({ class: "said" }, content)];
  return div({ class: "turns" }, parts.map(part));
}

function columnForm(columns, read, open) {
  const question = ([name, words]) =>
    label(
      { class: "field" },
      span({}, words, " ", code({ class: "quiet" }, name)),
      input({ name, value: columns[name], autocapitalize: "off" }),
    );
  const onsubmit = (event) => {
    event.preventDefault();
    read(Object.fromEntries([...new FormData(event.target)].filter(([, column]) => column.trim())));
  };
  return details(
    { class: "more", open },
    summary({}, "Say which column is which"),
    form(
      { class: "stack tight", onsubmit },
      p({ class: "quiet small" }, "Give the names that your file has. Leave out those that it lacks."),
      div({ class: "halves" }, Object.entries(COLUMN_QUESTIONS).map(question)),
      div({}, button({}, "Read it again")),
    ),
  );
}
