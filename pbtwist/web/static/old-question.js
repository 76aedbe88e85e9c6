// The page's state, as a query for the API and as a command.

import { isFixed } from "./old-state.js";

const UNITS = { s: 1, m: 60, h: 3600, d: 86400, w: 604800 };
const OPS = { "==": 1, "!=": 2, "~": 8, "*": 7 };

// A filter is kept as a tag's name, a sign and a value, so that no value needs escaping.
export function parseFilter(text) {
  const [, name, sign, value] = text.match(/^([\w.()@]+)(==|!=|~|\*)(.*)$/s) ?? [];
  if (!sign) throw new Error(`The link has a filter that makes no sense: ${text}`);
  return { name, sign, value };
}

export const apiTerms = (state) => state.where.map(parseFilter).map(({ name, sign, value }) => ({ name, value, op: OPS[sign] }));

// As `--where` and /analytics/series take them. Only after `==` and `!==` does every character stand for itself.
export const shortTerms = (state) => state.where.map(parseFilter).map(({ name, sign, value }) => {
  if (sign === "==" || sign === "~") return name + sign + value;
  if (sign === "!=") return `${name}!==${value}`;
  if (/^[\w./:-]*$/.test(value)) return `${name}=${value}*`;
  return `${name}~${value.replace(/[\\^$.*+?()[\]{}|"' =]/g, "\\$&")}.*`;
});

export const aggregate = (state, name) => state.fn === "BITS" ? `RATE(${name}) * 8` : `${state.fn}(${name})`;

// In milliseconds.
export function range(state, now) {
  const [, count, unit] = state.last.match(/^(\d+)([smhdw])$/) ?? [];
  const ends = isFixed(state) ? [Date.parse(state.from), Date.parse(state.to)] : [now - count * UNITS[unit] * 1000, now];
  if (!ends.every(Number.isFinite)) throw new Error("The link has a time range that makes no sense.");
  return ends.map((end) => Math.max(0, end));
}

function quoted(word) {
  if (/^[\w@%+:,./-][\w@%+=:,./-]*$/.test(word)) return word;
  // Pasted into a terminal, a control character would act.
  const escape = (text) => [...new TextEncoder().encode(text)].map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
  return `'${word.replaceAll("'", "'\\''").replace(/\p{C}+/gu, (text) => `'$'${escape(text)}''`)}'`;
}

export function command(state, table, bucket) {
  const short = (name) => table.columns.find((column) => column.name === name)?.short_name ?? name;
  const words = ["pbtwist", "query", table.name, "--api", new URL(".", location).href.replace(/\/$/, "")];
  words.push(...(isFixed(state) ? ["--start-time", state.from, "--end-time", state.to] : ["--last", state.last]));
  if (state.column) {
    words.push("--select", `T=${bucket}`, ...state.split.map(short), aggregate(state, short(state.column)), "--top", state.top);
  }
  if (state.where.length) words.push("--where", ...shortTerms(state));
  return words.map(quoted).join(" ");
}
