// The view for SQL: an editor, and the answer as a table or a chart.

import { ask, askAgain } from "./answers.js";
import { parseExactly, QUERY_SECONDS, request } from "./api.js";
import { askTables, isChartable, isData, seriesTags, shortTableName } from "./catalogue.js";
import { cell, timeCell, valueIn } from "./cells.js";
import { h, redraw } from "./dom.js";
import { counted, dateTime, exact, zoneAt } from "./format.js";
import { answered, breakable, message, moreButton, rowsWanted, sentence, table, tabs } from "./parts.js";
import { commandLine, warningsOf } from "./question.js";
import { copiedText, shareButtons } from "./share.js";
import { isNumeric, isTime, sqlChart } from "./sql-chart.js";
import { change, link } from "./state.js";
import { isCounter } from "./units.js";

const MOST_CHARACTERS = 8_000_000; // An answer may have gigabytes, which would be the end of the tab.
const MOST_LISTED = 300;
const TABS = [{ name: "", label: "Table" }, { name: "chart", label: "Chart" }];

let draft; // {over, text}: what has been typed over the statement of the URL.
let download; // {sql, error} while a download runs, or after it has failed.
let listed; // This table's columns are shown.

// Each row of an answer is on a line of its own, so a long one can be cut after any line.
async function readStart(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let text = "";
  while (text.length < MOST_CHARACTERS) {
    const { value, done } = await reader.read();
    if (done) return { text, isCut: false };
    text += value;
  }
  await reader.cancel();
  const end = text.lastIndexOf("\n");
  return { text: `${text.slice(0, end).replace(/,$/, "")}${text.slice(0, end).endsWith("]") ? "" : "]"}}`, isCut: true };
}

async function loadSql(sql, signal) {
  const began = performance.now();
  const { text, isCut, headers } = await request("sql?with=columns", { body: { sql }, signal, seconds: QUERY_SECONDS, read: readStart });
  const { columns, value, warnings = JSON.parse(headers.get("x-warnings") ?? "[]") } = parseExactly(text);
  return { columns, rows: value, warnings, isCut, milliseconds: Math.round(performance.now() - began) };
}

async function downloadCsv(sql) {
  download = { sql };
  redraw();
  try {
    const read = async (response) => ({ blob: await response.blob() });
    const { blob } = await request("sql?format=csv", { body: { sql }, seconds: QUERY_SECONDS, read });
    const href = URL.createObjectURL(blob);
    Object.assign(document.createElement("a"), { href, download: "pbtwist.csv" }).click();
    setTimeout(URL.revokeObjectURL, 60_000, href);
    download = undefined;
  } catch (error) {
    download = { sql, error };
  }
  redraw();
}

const quoted = (name) => `"${name.replaceAll('"', '""')}"`;
// A word of SQL's own, such as "order", needs quotes, and none of those has a digit or an underscore.
const identifier = (name) => /^[a-z]\w*[_\d]\w*$/i.test(name) ? name : quoted(name);

function examples(tables, chosen) {
  const own = chosen ?? tables.find((each) => each.columns.some(isCounter)) ?? tables[0];
  const name = shortTableName(tables, own), numbers = own.columns.filter(isChartable), counter = numbers.find(isCounter);
  const keys = seriesTags(own), tags = keys.slice(keys.length > 1 ? 1 : 0).map(({ short_name }) => identifier(short_name)).join(", ");
  const recent = "WHERE T > now() - INTERVAL 1 HOUR", rates = `FROM rates('${name}', '${counter?.short_name}', '1m')\n${recent}`;
  return [
    [`The newest rows of ${name}`, `SELECT * FROM ${identifier(name)}\n${recent}\nORDER BY T DESC LIMIT 100`],
    counter && [`The rate of ${counter.short_name}`, `SELECT T, ${tags}, sum(rate) AS rate\n${rates}\nGROUP BY ALL ORDER BY ALL`],
    counter && ["Its 95th percentile", `SELECT ${tags}, quantile_disc(rate, 0.95) AS p95\n${rates}\nGROUP BY ALL ORDER BY p95 DESC LIMIT 20`],
  ].filter(Boolean);
}

function insert(text) {
  const editor = document.getElementById("editor");
  editor.focus();
  editor.setRangeText(text, editor.selectionStart, editor.selectionEnd, "end");
  editor.dispatchEvent(new Event("input"));
}

function reference(tables) {
  const entry = (each) => {
    const name = shortTableName(tables, each), isOpen = listed === each.name;
    const column = ({ short_name, kinds }) => h("li", {}, h("button", { onclick: () => insert(identifier(short_name)) },
      h("span", {}, short_name), h("small", {}, short_name === "T" ? "time" : kinds.join(", "))));
    const toggle = () => { listed = isOpen ? undefined : each.name; redraw(); };
    return h("li", { key: each.name, class: "branch" },
      h("div", {},
        h("button", { class: "fold", "aria-label": `Fold or unfold ${name}`, "aria-expanded": String(isOpen), onclick: toggle }),
        h("button", { title: each.name, onclick: () => { listed = each.name; insert(identifier(name)); } }, h("span", {}, breakable(name)))),
      isOpen && h("ul", {}, each.columns.filter((one) => one.name === "T" || isData(one)).map(column)));
  };
  return h("aside", { class: "reference" }, h("p", { class: "soft" }, "Click a name to insert it."),
    h("div", { id: "tree" }, h("ul", {}, tables.slice(0, MOST_LISTED).map(entry)),
      tables.length > MOST_LISTED && h("p", { class: "soft" }, `Explore can search all ${exact(tables.length)} tables.`)));
}

function asTable(state, { columns, rows }) {
  const shown = columns.map((column) => {
    const by = (row) => valueIn(row, column.name);
    const local = (text) => /^\d{4}-.*Z$/.test(text) ? timeCell(BigInt(Date.parse(`${text.slice(0, 19)}Z`)) * 1000n + BigInt(text.slice(20, 26))) : cell(text);
    return { id: `.${column.name}`, title: column.name, hint: column.type, number: isNumeric(column), by, cell: (row) => (isTime(column) ? local : cell)(by(row)) };
  });
  const most = rowsWanted(state);
  return [
    table(shown, rows, { id: "rows", sort: state.sort, most }),
    rows.length > most && moreButton(state, `These are the first ${exact(most)} rows.`),
  ];
}

function answerCard(state, isEdited) {
  const result = ask(loadSql, state.sql, { every: Infinity }), show = state.as === "chart" ? "chart" : "";
  const mine = download?.sql === state.sql ? download : undefined;
  const draw = (answer) => [
    h("div", { class: "heading tabbed" }, tabs(TABS, show, (name) => link({ as: name || undefined, sort: "" })),
      h("div", { class: "controls" },
        h("span", { id: "subtitle", class: "soft" }, `${answer.isCut ? "Over " : ""}${counted(answer.rows.length, "row")} in ${exact(answer.milliseconds)} ms, `,
          `at ${dateTime(result.at)} ${zoneAt(result.at)}`),
        h("button", { disabled: Boolean(mine && !mine.error), onclick: () => downloadCsv(state.sql) }, "Download CSV"))),
    mine?.error && message("error", sentence(mine.error.message)),
    answer.isCut && message("warning", "The answer is too large for a page, so this is only its start. The CSV has all of it."),
    warningsOf(answer),
    !answer.rows.length ? h("p", { id: "nothing" }, "The answer has no rows.") : show ? sqlChart(answer, state.sort) : asTable(state, answer),
  ];
  return [
    isEdited && h("p", { id: "edited", class: "soft" }, "This is the answer from before your edit."),
    h("section", { id: "result", class: isEdited || (result.isLoading && result.value) ? "card stale" : "card" }, answered(result, draw)),
  ];
}

export function sqlView(state) {
  const tables = askTables().value ?? [];
  if (draft?.over !== state.sql) draft = undefined;
  const text = draft?.text ?? state.sql;
  const run = (sql) => {
    draft = undefined;
    if (sql === state.sql) askAgain(({ load }) => load === loadSql);
    change({ sql, sort: "", rows: undefined });
    redraw();
  };
  const editor = h("textarea", {
    id: "editor", "aria-label": "SQL", spellcheck: "false", autocapitalize: "off", value: text, placeholder: "SELECT …",
    rows: Math.min(20, Math.max(5, text.split("\n").length + 1)),
    oninput: (event) => { draft = { over: state.sql, text: event.target.value }; redraw(); },
    onkeydown: (event) => { if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) run(event.target.value); },
  });
  const offered = tables.length ? examples(tables, tables.find(({ name }) => name === (listed ?? state.table))) : [];
  const hasStatement = Boolean(state.sql.trim());
  return {
    title: "SQL",
    body: [tables.length > 0 && reference(tables), h("main", { id: "sql" },
      h("section", { class: "card" }, editor,
        h("div", { class: "controls" },
          h("button", { class: "primary", title: "Ctrl+Enter", onclick: () => run(text) }, "Run"),
          offered.map(([label, sql]) => h("button", { class: "chip", title: sql, onclick: () => run(sql) }, label)),
          h("span", { class: "gap" }), text === state.sql && hasStatement && shareButtons(commandLine("sql", state.sql.replace(/^-/, " -"))))),
      copiedText(), hasStatement && answerCard(state, text !== state.sql))],
  };
}
