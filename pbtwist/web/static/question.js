// A question about one table, put to the API or written as the command that gives the same answer.
//
// It is {table, select, where, period}, with `top`, `totals`, `sort`, `descending` and `limit` if need be.

import { parseExactly, QUERY_SECONDS, request } from "./api.js";
import { loadSpan } from "./catalogue.js";
import { h } from "./dom.js";
import { dateTime } from "./format.js";
import { message } from "./parts.js";
import { showSpan } from "./range.js";

// Returns {rows, warnings}.
export async function query({ table, select, where, top, totals, sort, descending, limit }, [from, to], signal) {
  const body = {
    table, select_fields: select, start_time: `${from}000`, end_time: `${to}000`, where: where.map((each) => `(${each})`).join(" AND "),
    top, limit, sort_fields: sort && [sort], sort: descending ? 2 : 1,
  };
  const { value, warnings = [] } = parseExactly((await request(totals ? "query?with=totals" : "query", { body, signal, seconds: QUERY_SECONDS })).text);
  return { rows: value, warnings };
}

// Returns {warnings, reason, span}. The engine's reason for an empty answer is set apart from its other warnings. If the
// range is to blame, `span` has the times of the table's rows.
export async function remarks(table, warnings, signal) {
  const reason = warnings.find((warning) => warning.startsWith("No rows"));
  const span = reason?.startsWith("No rows are in this time range") ? await loadSpan(table, signal) : undefined;
  return { warnings: warnings.filter((warning) => warning !== reason), reason, span };
}

export const warningsOf = ({ warnings }) => h("div", { id: "warnings" }, warnings.map((warning) => message("warning", warning)));

export function nothing({ reason = "No rows match.", span }) {
  return h("p", { id: "nothing" }, !span ? reason : [
    `No rows are in this range. The table's are from ${dateTime(span[0])} to ${dateTime(span[1])}.`,
    h("button", { onclick: () => showSpan(span) }, "Show that range"),
  ]);
}

function quoted(word) {
  if (/^[\w@%+:,./-][\w@%+=:,./-]*$/.test(word)) return word;
  // Pasted into a terminal, a control character would act.
  const escape = (text) => [...new TextEncoder().encode(text)].map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
  return `'${word.replaceAll("'", "'\\''").replace(/\p{C}+/gu, (text) => `'$'${escape(text)}''`)}'`;
}

export const commandLine = (name, subject, ...words) =>
  ["pbtwist", name, subject, "--api", new URL(".", location).href.replace(/\/$/, ""), ...words].map(String).map(quoted).join(" ");

export function command({ table, select, where, period, top, sort, descending, limit }) {
  const iso = (time) => new Date(time).toISOString();
  const range = period.last === "all" ? ["--all"] : period.last ? ["--last", period.last] : ["--from", iso(period.from), "--to", iso(period.to)];
  const option = (name, ...values) => values[0] ? [name, ...values] : [];
  // The command would take a field that starts with a minus for an option.
  return commandLine("query", table, ...range, "--select", ...select.map((field) => field.replace(/^-/, " -")), ...option("--where", ...where),
    ...option("--top", top), ...option("--sort", sort), ...(descending ? ["--descending"] : []), ...option("--limit", limit));
}
