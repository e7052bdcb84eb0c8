// Boxes that tell the reader something.

import { tags } from "../dom.js";

const { a, code, div, h1, p } = tags;

/** `level` is "info", "warning" or "error". */
export const notice = (level, ...children) =>
  div({ class: `notice ${level}`, role: level === "error" && "alert" }, children);

export const nothing = (words, ...more) => div({ class: "nothing" }, p({}, words), more);

export const deadEnd = (words) => [
  h1({}, "This page cannot be shown"),
  notice("error", prose(words)),
  p({}, a({ href: "#/" }, "Back to the card")),
];

/** The schema's descriptions put names between backticks. */
export const prose = (text) => text.split("`").map((part, index) => (index % 2 ? code({}, part) : part));
