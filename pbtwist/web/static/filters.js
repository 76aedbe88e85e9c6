// Filters: their controls, and the conditions that they stand for.
//
// The URL keeps each as a column's name, a sign and a value, so that no value needs escaping there.

import { ask } from "./answers.js";
import { get } from "./api.js";
import { columnOf, isData, tablePath } from "./catalogue.js";
import { inWords } from "./cells.js";
import { h, redraw } from "./dom.js";
import { choice, Mistake } from "./parts.js";
import { endsOf } from "./range.js";
import { change } from "./state.js";

const SIGNS = {
  "==": "is", "!=": "is not", "*": "starts with", "~": "matches regex", ">": "is above", "<": "is below", "=": "is like", "<>": "is not like",
};
const OFFERED = Object.entries(SIGNS).slice(0, -2); // The last two come from typing a pattern.
const ALTERNATIVES = ["==", "=", "*", "~"];
const PATTERN = /\*|^[\d.]+\/\d+$|^[\da-f]*:[\da-f:]*\/\d+$/i; // Such as "ams*" or "10.0.0.0/8".
const MOST_KNOWN_VALUES = 10_000, MOST_SUGGESTIONS = 1000;

export function parseFilter(text) {
  const [, name, sign, value] = text.match(/^([\w.()@]+)(==|!=|<>|[=~*<>])(.*)$/s) ?? [];
  return { name, sign, value };
}

export const escapeRegex = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

// In a condition, a value in double quotes stands for itself, but can't hold one. A regex can, as \x22.
export function term({ name, sign, value }) {
  const not = sign === "!=" || sign === "<>" ? "!" : "";
  const matches = (regex) => `${name}${not}~"${regex.replace(/\\.|"/gs, (part) => part.endsWith('"') ? "\\x22" : part)}"`;
  const isPlain = /^[\w./:*-]+$/.test(value);
  if (sign === "~") return matches(value);
  if (sign === "*") return isPlain && !value.includes("*") ? `${name}=${value}*` : matches(`${escapeRegex(value)}.*`);
  if (sign === "=" || sign === "<>") return isPlain ? `${name}${not}=${value}` : matches(value.split("*").map(escapeRegex).join(".*"));
  if (sign === "<" || sign === ">") return `${name}${sign}"${value}"`;
  return value.includes('"') ? matches(escapeRegex(value)) : `${name}${not}="${value}"`;
}

// Filters that name values of one column are alternatives, as no row could meet them all.
const grouped = (where) => [...Map.groupBy(where, (text) => {
  const { name, sign } = parseFilter(text);
  return ALTERNATIVES.includes(sign) ? name : text;
}).values()];

// Returns conditions in the command's language, all of which must hold.
export function conditions(where) {
  const wrong = where.find((text) => !parseFilter(text).sign);
  if (wrong !== undefined) throw new Mistake(`The link has a filter that makes no sense: ${wrong}`);
  return grouped(where).map((texts) => texts.map((text) => term(parseFilter(text))).join(" OR "));
}

// The filters with these [name, value] pairs in place of any others on those names.
export const narrowed = (where, pairs) => [
  ...where.filter((text) => !pairs.some(([name]) => name === parseFilter(text).name)), ...pairs.map(([name, value]) => `${name}==${value}`),
];

export const applicable = (where, table) => where.filter((text) => columnOf(table, parseFilter(text).name));

async function loadValues({ table, name, period }, signal) {
  const [from, to] = await endsOf(period, table, signal);
  return (await get(`${tablePath(table, "column-values", name)}?from=${from}&to=${to}&limit=${MOST_KNOWN_VALUES}`, signal)).map(String);
}

// Turns what was typed into a filter. A value that the column has stands for itself, spaces and stars included.
function meant(name, sign, typed, known) {
  if (known.includes(typed)) return name + sign + typed;
  const value = typed.trim();
  if (value === '""') return name + sign;
  if (sign === "*") return value.includes("*") ? `${name}=${value.replace(/\*?$/, "*")}` : name + sign + value;
  return name + (PATTERN.test(value) ? { "==": "=", "!=": "<>" }[sign] ?? sign : sign) + value;
}

const draft = { name: "", sign: "==", wantsValues: false };
const edit = (changes) => { Object.assign(draft, changes); redraw(); };

export function filterBar(state, table, period) {
  const rank = (column) => column.name === "Source" ? 1 : column.index ? 0 : 2;
  const columns = table.columns.filter(isData).toSorted((a, b) => rank(a) - rank(b));
  const column = columnOf(table, draft.name) ?? columns[0];
  const suggests = draft.wantsValues && column.index && period;
  const known = (suggests && ask(loadValues, { table: table.name, name: column.name, period }, { every: 60_000 }).value) || [];

  const onsubmit = (event) => {
    event.preventDefault();
    const input = event.target.elements.typed;
    const filter = meant(column.short_name, draft.sign, input.value, known);
    input.value = "";
    change({ where: [...new Set([...state.where, filter])] });
  };
  const chip = (text) => {
    const { name, sign, value } = parseFilter(text);
    const onclick = () => change({ where: state.where.filter((other) => other !== text) });
    return h("button", { type: "button", class: "chip", "aria-pressed": "true", title: "Remove this filter", onclick },
      sign ? `${name} ${SIGNS[sign]} ${inWords(value)}` : text, " ×");
  };
  const joined = (word, items) => items.map((item, place) => [place > 0 && h("span", { class: "soft" }, word), item]);
  const adding = [
    choice("Column", column.short_name, columns.map(({ short_name }) => [short_name, short_name]), (name) => edit({ name })),
    choice("Comparison", draft.sign, OFFERED, (sign) => edit({ sign })),
    h("input", {
      name: "typed", list: "values", "aria-label": "Value", placeholder: "a value, or ams*", autocomplete: "off", required: true,
      pattern: ".*\\S.*", title: 'Type a value. "" is the empty one.',
      onfocus: () => setTimeout(edit, 0, { wantsValues: true }),
    }),
    h("datalist", { id: "values" }, known.slice(0, MOST_SUGGESTIONS).map((value) => h("option", { value }))),
    h("button", {}, "Add filter"),
  ];
  return h("form", { id: "filters", class: "controls", onsubmit },
    h("span", { class: "label" }, "Where"),
    joined("and", grouped(state.where).map((texts) => h("span", { class: "controls terms" }, joined("or", texts.map(chip))))),
    h("span", { class: "controls adding" }, adding));
}
