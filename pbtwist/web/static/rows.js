// A table's newest rows, and each of its series' latest values.

import { isData, isNumber, seriesTags } from "./catalogue.js";
import { cell, timeCell, valueIn } from "./cells.js";
import { h } from "./dom.js";
import { ago, exact } from "./format.js";
import { groupId } from "./lines.js";
import { answered, choice, moreButton, rowsWanted, sorted, table as grid } from "./parts.js";
import { command, nothing, query, remarks, warningsOf } from "./question.js";
import { askAbout, endsOf } from "./range.js";
import { change } from "./state.js";

const COLUMNS_AT_ONCE = 60; // A query may have LAST of 64.
const HEARD = "LAST(T)";

const dataColumn = (column, key = column.short_name) =>
  ({ title: column.short_name, hint: column.name, number: isNumber(column), key, cell: (row) => cell(valueIn(row, key)) });

// One row more than is wanted shows whether there are more.
async function answerOf(question, range, { rows, warnings }, limit, signal) {
  return { range, rows: rows.slice(0, limit), hasMore: rows.length > limit, ...await remarks(question.table, warnings, signal) };
}

// The end of a long range usually holds enough rows, and then the rest needn't be read.
async function loadRows(question, signal, { limit }) {
  const range = await endsOf(question.period, question.table, signal);
  const since = (from) => query({ ...question, limit: limit + 1 }, [from, range[1]], signal);
  const start = range[1] - Math.max(600_000, Math.ceil((range[1] - range[0]) / 100));
  const newest = start > range[0] ? await since(start) : undefined;
  return answerOf(question, range, newest?.rows.length > limit ? newest : await since(range[0]), limit, signal);
}

export function newestRows(state, _, table, { period, where }) {
  const columns = table.columns.filter(isData).toSorted((a, b) => b.index - a.index).map((column) => dataColumn(column));
  const question = { table: table.name, select: ["T", "UUID", ...columns.map(({ key }) => key)], where, period, descending: true };
  const limit = rowsWanted(state);
  const result = askAbout(loadRows, question, { limit });
  const draw = (answer) => [
    warningsOf(answer),
    !answer.rows.length ? nothing(answer) : [
      grid([{ title: "Time", cell: (row) => timeCell(row.T) }, ...columns], answer.rows,
        { id: "rows", class: "cards", attributes: (row) => ({ key: row.UUID }) }),
      answer.hasMore && moreButton(state, `These are the newest ${exact(answer.rows.length)} rows.`),
    ],
  ];
  return { range: result.value?.range, command: command({ ...question, limit }), body: answered(result, draw) };
}

async function loadLatest(question, signal, { limit, ...order }) {
  const range = await endsOf(question.period, question.table, signal);
  return answerOf(question, range, await query({ ...question, ...order, limit: limit + 1 }, range, signal), limit, signal);
}

export function latestValues(state, _, table, { period, where }) {
  const keys = seriesTags(table);
  const others = table.columns.filter((column) => isData(column) && !keys.includes(column)).toSorted((a, b) => b.index - a.index);
  const first = others[state.first] ? Number(state.first) : 0;
  // A series may have reported since a fixed range ended.
  const heard = (time) => period.last ? h("span", { title: timeCell(time) }, ago(Number(time) / 1000)) : timeCell(time);
  const columns = [
    ...keys.map((column) => dataColumn(column)),
    { title: period.last ? "Last heard" : "Last in range", key: HEARD, cell: (row) => HEARD in row && heard(row[HEARD]) },
    ...others.slice(first, first + COLUMNS_AT_ONCE).map((column) => dataColumn(column, `LAST(${column.short_name})`)),
  ].map((column) => ({ ...column, id: column.key, by: (row) => valueIn(row, column.key) }));
  const question = { table: table.name, select: columns.map(({ key }) => key), where, period };
  const sort = columns.find(({ id }) => id === state.sort.replace(/^-/, ""))?.id;
  const detail = { limit: rowsWanted(state), sort, descending: Boolean(sort) && state.sort.startsWith("-") };
  const result = askAbout(loadLatest, question, detail);

  const pages = others.filter((_, place) => place % COLUMNS_AT_ONCE === 0).map((column, page) => {
    const start = page * COLUMNS_AT_ONCE;
    return [String(start), `Columns ${start + 1} to ${Math.min(start + COLUMNS_AT_ONCE, others.length)}, from ${column.short_name}`];
  });
  const tagsOf = (row) => groupId(keys.map(({ short_name }) => valueIn(row, short_name)));
  const naturally = [{ id: "tags", by: tagsOf }]; // This puts port 2 before port 10.
  const draw = (answer) => [
    warningsOf(answer),
    !answer.rows.length ? nothing(answer) : [
      grid(columns, sort ? answer.rows : sorted(naturally, answer.rows, "tags"),
        { id: "latest", class: "cards", sort: state.sort, attributes: (row) => ({ key: tagsOf(row) }) }),
      answer.hasMore ? moreButton(state, `These are the first ${exact(answer.rows.length)} series.`)
        : h("p", { class: "soft" }, `${exact(answer.rows.length)} series reported in this range.`),
    ],
  ];
  return {
    range: result.value?.range, command: command({ ...question, ...detail, limit: undefined }),
    body: [pages.length > 1 && h("div", {}, choice("Columns", String(first), pages, (start) => change({ first: start }))), answered(result, draw)],
  };
}
