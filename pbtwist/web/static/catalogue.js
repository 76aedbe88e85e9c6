// The collector's tables and their columns.

import { ask } from "./answers.js";
import { get } from "./api.js";

const NUMBERS = ["int", "uint", "double", "decimal"];

const loadTables = (_, signal) => get("tables?with=columns", signal);

export const askTables = () => ask(loadTables, null, { every: 4000 });

export const isNumber = (column) => column.kinds.some((kind) => NUMBERS.includes(kind));
export const isData = (column) => column.name !== "T" && column.name !== "UUID";
export const isChartable = (column) => isNumber(column) && !column.index && isData(column);
export const columnOf = (table, name) => table.columns.find((column) => column.name === name || column.short_name === name);

// The type's name, and then the fields that lead to the table. A vendor's table doesn't repeat the first in its `display_name`.
export function levelsOf({ stat_name, display_name }) {
  const rest = `${display_name}.`.startsWith(`${stat_name}.`) ? display_name.slice(stat_name.length + 1) : display_name;
  return [stat_name, ...rest.split(".").filter(Boolean)];
}

// The tags that tell a table's series apart, or that may.
export function seriesTags(table) {
  const names = new Set(table.series.flatMap(({ keys, tags }) => [...keys, ...tags]));
  return table.columns.filter((column) => names.has(column.name));
}

// The shortest end of a table's name that no other ends with.
export function shortTableName(tables, table) {
  const parts = table.name.split(".");
  const tails = parts.map((_, place) => parts.slice(-1 - place).join("."));
  const isOwn = (tail) => tables.every((other) => other === table || !other.name.endsWith(`.${tail}`));
  return tails.find(isOwn) ?? table.name;
}

export const tablePath = (table, ...rest) => ["table", table, ...rest].map(encodeURIComponent).join("/");

// The first and last time of a table's rows, in milliseconds, or undefined.
export async function loadSpan(table, signal) {
  const { span } = await get(`${tablePath(table, "schema")}?with=span`, signal);
  return span ? [Math.floor(Number(span[0]) / 1000), Math.ceil(Number(span[1]) / 1000)] : undefined;
}
