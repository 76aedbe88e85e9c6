// Finds columns by the words in their names, and tags' values, such as a router's name.

import { ask } from "./answers.js";
import { get } from "./api.js";
import { tablePath } from "./catalogue.js";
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
    const open = tests.filter((test) => !test(`.${table.display_name}`));
    const having = (some) => columns.filter(({ name }) => open[some]((test) => test(name)));
    const best = having("every");
    if (best.length || !open.length) return best;
    return open.every((test) => columns.some(({ name }) => test(name))) ? having("some") : undefined;
  };
}

// A tag is looked for in the highest table that has it, and the highest tables come first.
async function loadTagValues({ text }, signal, tags) {
  await new Promise((resolve) => setTimeout(resolve, TYPING_MS));
  const began = performance.now(), found = [];
  for (const { table, name, short_name } of tags()) {
    if (found.length >= MOST_VALUES || performance.now() - began > PATIENCE_MS) return { found: found.slice(0, MOST_VALUES), isCut: true };
    const where = term({ name, sign: "~", value: `(?i).*${escapeRegex(text)}.*` });
    const values = await get(`${tablePath(table, "column-values", name)}?${new URLSearchParams({ where })}`, signal);
    found.push(...values.map((value) => ({ table, name, short_name, value })));
  }
  return { found: found.slice(0, MOST_VALUES), isCut: found.length > MOST_VALUES };
}

function textTags(tables) {
  const tags = new Map();
  for (const table of tables.toSorted((a, b) => a.name.split(".").length - b.name.split(".").length)) {
    for (const { name, short_name } of table.columns.filter(({ index, kinds }) => index && kinds.includes("string"))) {
      const key = `${table.stat_name} ${name}`;
      if (!tags.has(key)) tags.set(key, { table: table.name, name, short_name });
    }
  }
  return [...tags.values()].sort((a, b) => (a.name === "Source") - (b.name === "Source"));
}

// The answer is {found, isCut}, and each of `found` is {table, name, short_name, value}.
export const askTagValues = (text, tables) => ask(loadTagValues, { text }, { every: Infinity, detail: () => textTags(tables) });
