// Pieces that several views use.

import { dateTime, zoneAt } from "./format.js";
import { h } from "./dom.js";
import { change } from "./state.js";

// Something in the URL makes no sense.
export class Mistake extends Error {}

// The API's messages start in lower case.
export const sentence = (text) => text.replace(/^[a-z]+\b(?![_.(])/, (word) => word[0].toUpperCase() + word.slice(1));

// This lets a long name break after an underscore or a dot.
export const breakable = (name) => name.split(/(?<=[_.])/).map((part) => [part, h("wbr")]);

// `kind` is "error" or "warning".
export const message = (kind, ...children) => h("p", { class: kind, role: kind === "error" ? "alert" : "status" }, ...children);

// Draws what `ask` returned: a wait, an error, or `draw(value)`, which is dimmed and dated if its refresh has failed.
export function answered({ value, error, at, isLoading }, draw) {
  const hasValue = value !== undefined;
  return h("div", { class: "answer", "aria-busy": String(Boolean(isLoading && !hasValue && !error)) },
    error && message("error", sentence(error.message), hasValue && `\nWhat follows is from ${dateTime(at)} ${zoneAt(at)}.`),
    hasValue ? h("div", { class: error ? "answer stale" : "answer" }, draw(value)) : !error && h("p", { class: "waiting" }, "Loading…"));
}

// A <select> of [value, label] pairs. A link may ask for a value that is not among them, and `labelOf` names that.
export function choice(label, value, options, choose, labelOf = String) {
  const all = options.some(([own]) => own === value) ? options : [...options, [value, labelOf(value)]];
  return h("select", { "aria-label": label, value, onchange: (event) => choose(event.target.value) },
    all.map(([own, text]) => h("option", { key: own, value: own }, text)));
}

// `choices` are {name, label}.
export const tabs = (choices, current, hrefOf) =>
  h("nav", {}, choices.map(({ name, label }) => h("a", { href: hrefOf(name), "aria-current": name === current && "page" }, label)));

export const rowsWanted = (state) => Math.max(1, Math.floor(state.rows) || 100);

export const moreButton = (state, text) => h("div", { class: "controls" },
  h("span", { class: "soft" }, text), h("button", { onclick: () => change({ rows: String(2 * rowsWanted(state)) }) }, "Show more"));

const collator = new Intl.Collator("en", { numeric: true });

export function compare(a, b) {
  if (typeof a === "string" || typeof b === "string") return collator.compare(String(a), String(b));
  return a < b ? -1 : a > b ? 1 : 0;
}

const lastSorted = new WeakMap(); // An answer of SQL may have a hundred thousand rows, and is drawn at each keystroke.

// `sort` is a column's id, with "-" before it for the greatest first. Absent values come last.
export function sorted(columns, rows, sort) {
  const by = columns.find((column) => column.id === sort.replace(/^-/, ""))?.by;
  if (!by) return rows;
  if (lastSorted.get(rows)?.sort === sort) return lastSorted.get(rows).inOrder;
  const isAbsent = (value) => value === undefined || value === null || Number.isNaN(value);
  const sign = sort.startsWith("-") ? -1 : 1;
  const inOrder = rows.map((row) => [by(row), row])
    .sort(([a], [b]) => isAbsent(a) || isAbsent(b) ? isAbsent(a) - isAbsent(b) : sign * compare(a, b)).map(([, row]) => row);
  lastSorted.set(rows, { sort, inOrder });
  return inOrder;
}

// A column is {title, cell(row), number, class}. With {id, by(row)} too, a click on its title sorts by it, through the
// URL's `sort`. `attributes(row)` gives those of a <tr>, such as its key. Only the first `most` rows are drawn.
// With the class "cards", a phone shows each row as a card of labelled values.
export function table(columns, rows, { sort = "", attributes = () => ({}), most = Infinity, ...rest } = {}) {
  const classOf = (column) => [column.number && "number", column.class].filter(Boolean).join(" ") || undefined;
  const head = (column) => {
    const order = sort === column.id ? "ascending" : sort === `-${column.id}` ? "descending" : undefined;
    const onclick = () => change({ sort: (order ? order === "ascending" : column.number) ? `-${column.id}` : column.id });
    return h("th", { class: classOf(column), "aria-sort": column.by && order, title: column.hint },
      column.by ? h("button", { type: "button", onclick }, column.title) : column.title);
  };
  const line = (row) => h("tr", attributes(row),
    columns.map((column) => h("td", { class: classOf(column), "data-title": column.title }, column.cell(row))));
  return h("div", { class: "scroll" }, h("table", rest,
    h("thead", {}, h("tr", {}, columns.map(head))), h("tbody", {}, sorted(columns, rows, sort).slice(0, most).map(line))));
}
