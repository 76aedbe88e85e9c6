// Finds columns by the words in their names, and tags' values, such as a router's name.

import { ask } from "./answers.js";
import { get } from "./api.js";
import { levelsOf, tablePath } from "./catalogue.js";
import { escapeRegex, term } from "./filters.js";

const SYNONYMS = [
  ["packet", "pkt"], ["drop", "discard"], ["byte", "octet", "traffic"], ["error", "err"], ["interface", "port", "if_"],
  ["temperature", "temp"], ["memory", "mem"], ["inbound", "ingress", "received", "rx", ".in_"], ["outbound", "egress", "sent", "tx", ".out_"],
];
const TYPING_MS = 300, PATIENCE_MS = 3000;
const MOST_VALUES = 20;

// Returns a function that gives those of a table's `columns` that the text finds, or undefined if it doesn't find the table.
// A name should have all the words. Where none has, as with "packet drops" and the columns "packets" and "drops", it is
// enough that the table has them all.
export function finder(text) {
  const tests = text.toLowerCase().split(/[\s/:-]+/).filter(Boolean).map((word) => {
    const stem = word.replace(/(?<=...)s$/, "");
    const spellings = SYNONYMS.find((words) => words.includes(stem)) ?? [stem];
    return (name) => spellings.some((spelling) => name.toLowerCase().includes(spelling));
  });
  return (table, columns) => {
    const open = tests.filter((test) => !test(table.name.replace("StatTable", "")));
    const having = (some) => columns.filter(({ name }) => open[some]((test) => test(name)));
    const best = having("every");
    if (best.length || !open.length) return best;
    return open.every((test) => columns.some(({ name }) => test(name))) ? having("some") : undefined;
  };
}

async function loadTagValues(text, signal, tags) {
  await new Promise((resolve) => setTimeout(resolve, TYPING_MS));
  const began = performance.now(), found = new Map();
  const answer = (isCut) => ({ found: [...found.values()].slice(0, MOST_VALUES), isCut: isCut || found.size > MOST_VALUES });
  for (const { key, table, name, short_name } of tags()) {
    if (found.size > MOST_VALUES || performance.now() - began > PATIENCE_MS) return answer(true);
    const where = term({ name, sign: "~", value: `(?i).*${escapeRegex(text)}.*` });
    for (const value of await get(`${tablePath(table, "column-values", name)}?${new URLSearchParams({ where, limit: MOST_VALUES + 1 })}`, signal)) {
      if (!found.has(`${key} ${value}`)) found.set(`${key} ${value}`, { table, name, short_name, value });
    }
  }
  return answer(false);
}

// Lists where to look, the likeliest first: tags of the highest levels, each in the first of its tables. If a tag's own level
// is a table, that has all its values. A vendor's tag such as `target` has no such table, and may be anywhere.
function placesFor(text, tables) {
  const pathOf = (table) => levelsOf(table).join("."), paths = new Set(tables.map(pathOf)), seen = new Map();
  const isAddress = /^(?=.*[.:])[\da-f.:]+$/i.test(text);
  return tables.flatMap((table) => table.columns.flatMap(({ name, short_name, index, kinds }) => {
    const level = name === "Source" ? table.stat_name : name.slice(0, name.lastIndexOf(".")), key = `${table.stat_name} ${name}`;
    if (!index || !kinds.includes("string") || (name === "Source" && !isAddress) || (paths.has(level) && level !== pathOf(table))) return [];
    seen.set(key, (seen.get(key) ?? 0) + 1);
    return { key, table: table.name, name, short_name, rank: name.split(".").length + seen.get(key) };
  })).sort((a, b) => a.rank - b.rank);
}

// The answer is {found, isCut}, and each of `found` is {table, name, short_name, value}.
export const askTagValues = (text, tables) => ask(loadTagValues, text, { every: Infinity, detail: () => placesFor(text, tables) });
