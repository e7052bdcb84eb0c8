// The shapes that pages are made of.

import { tags } from "../dom.js";

const { div, h2, li, span, table, tbody, td, th, thead, tr, ul } = tags;

export const heading = (title, ...beside) => div({ class: "heading" }, h2({}, title), beside);

/** On a narrow screen each row becomes a block, whose cells show their column's name. */
export function grid(columns, rows) {
  const cell = (content, index) => td({ "data-column": index > 0 && columns[index] }, content);
  return table(
    { class: "grid" },
    thead(
      {},
      tr(
        {},
        columns.map((name) => th({ scope: "col" }, name)),
      ),
    ),
    tbody(
      {},
      rows.map((cells) => tr({}, cells.map(cell))),
    ),
  );
}

/** Parts are `{ amount, colour, label }`, where a colour is the name of a CSS variable. */
export function bar(parts, whole) {
  const segment = ({ amount, colour, label }) =>
    span({ title: label, style: `width: ${(100 * amount) / (whole || 1)}%; background: var(--${colour})` });
  return div({ class: "bar" }, parts.map(segment));
}

export const swatch = (colour) => span({ class: "swatch", style: `background: var(--${colour})` });

export const legend = (parts) =>
  ul(
    { class: "legend" },
    parts.map(({ colour, label }) => li({}, swatch(colour), label)),
  );

const SERIES = 8;
export const seriesColour = (index) => `series-${index % SERIES}`;
