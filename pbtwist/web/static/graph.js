// The chart of a table: its controls, its queries, and the lines that their answers make.

import { now } from "./api.js";
import { columnOf, seriesTags } from "./catalogue.js";
import { valueIn } from "./cells.js";
import { chart } from "./chart.js";
import { h } from "./dom.js";
import { narrowed } from "./filters.js";
import { lengthInWords } from "./format.js";
import { legend } from "./legend.js";
import { groupId, styled } from "./lines.js";
import { answered, choice, message, Mistake } from "./parts.js";
import { command, nothing, query, remarks, warningsOf } from "./question.js";
import { askAbout, endsOf, showRange } from "./range.js";
import { change } from "./state.js";

const DAY = 86400;
const BUCKETS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200];
const TOPS = ["5", "10", "20", "50"].map((count) => [count, `Top ${count}`]);
const DETAILS = [["30", "Coarse"], ["120", "Normal"], ["600", "Fine"]];

function bucketFor([from, to], points) {
  const least = (to - from) / 1000 / points;
  return BUCKETS.find((seconds) => seconds >= least) ?? Math.ceil(least / DAY) * DAY;
}

const overTime = (part, seconds) => ({ ...part, select: [`T=${seconds}`, ...part.select] });

// The figures for the whole range are asked for too, since a mean of buckets is not the true mean.
async function loadPart(part, range, seconds, signal) {
  const { rows, warnings } = await query({ ...overTime(part, seconds), totals: true }, range, signal);
  const { points = [], totals = [] } = Object.groupBy(rows, (row) => "T=" in row ? "points" : "totals");
  const bucket = seconds * 1000, end = Math.min(range[1], now());
  const valuesOf = (row) => part.tags.map((tag) => valueIn(row, tag));
  const groups = Map.groupBy(points, (row) => groupId(valuesOf(row)));
  const lines = totals.flatMap((total, rank) => part.measures.map((measure) => ({
    measure, rank, tags: valuesOf(total), overall: valueIn(total, measure.key),
    points: (groups.get(groupId(valuesOf(total))) ?? []).filter((row) => Object.hasOwn(row, measure.key)).map((row) => {
      const start = Number(row["T="]) / 1000;
      const [from, to] = [Math.max(start, range[0]), Math.max(start, Math.min(start + bucket, range[1]))];
      return { from, to, value: row[measure.key], isPartial: start < range[0] || start + bucket > end };
    }),
  })));
  const drawn = lines.filter((line) => line.points.some(({ value }) => Number.isFinite(Number(value))));
  const lacking = points.length ? part.measures.filter((measure) => !drawn.some((line) => line.measure === measure)) : [];
  const said = await remarks(part.table, warnings, signal);
  return { ...said, lines: drawn, lacking, measures: part.measures, hasMore: totals.length > part.top };
}

async function loadChart({ parts, period, points }, signal) {
  const range = await endsOf(period, parts[0].table, signal);
  const seconds = bucketFor(range, points);
  const answers = [];
  // A browser makes six requests at once, and the page must have one left to tell whether the collector hangs.
  for (const part of parts) answers.push(await loadPart(part, range, seconds, signal));
  const lines = styled(answers.flatMap((answer) => answer.lines).sort((a, b) => a.rank - b.rank));
  return { range, seconds, answers, lines, end: Math.min(range[1], now()) };
}

function notes({ answers, lines }) {
  return [...new Set(answers.flatMap((answer) => [
    ...answer.warnings,
    ...answer.measures.flatMap(({ caution }) => caution || []),
    ...answer.lacking.map(({ label }) => `${label} has no line, as it gives no number for these rows.`),
    ...(lines.length && answer.reason ? [`${answer.measures.map(({ label }) => label).join(", ")}: ${answer.reason}`] : []),
  ]))];
}

export function splitControls(state, table) {
  const chip = ({ name, short_name }) => {
    const isOn = state.split.includes(name);
    const onclick = () => change({ split: isOn ? state.split.filter((other) => other !== name) : [...state.split, name] });
    return h("button", { type: "button", class: "chip", "aria-pressed": String(isOn), title: name, onclick }, short_name);
  };
  return h("div", { id: "split", class: "controls" },
    h("span", { class: "label" }, "Split by"), table.columns.filter((column) => column.index).map(chip), h("span", { class: "gap" }),
    choice("Lines", state.top, TOPS, (top) => change({ top }), (top) => `Top ${top}`),
    choice("Detail", state.points, DETAILS, (points) => change({ points }), (points) => `${points} points`));
}

// Returns {range, subtitle, command, body}.
export function graph(state, tables, main, { period, where, measures }) {
  if (!measures.length) return { body: h("p", { id: "nothing" }, "Click a number in the list of tables, or type an expression.") };
  const [top, points] = [state.top, state.points].map(Number);
  if (![top, points].every((count) => Number.isInteger(count) && count > 0 && count <= 2000)) {
    throw new Mistake("The link has a number of lines or points that makes no sense.");
  }
  const tagsIn = (table) => state.split.map((name) => columnOf(table, name)?.short_name ?? name);
  const parts = [...Map.groupBy(measures, ({ table }) => table)].map(([table, own]) => {
    const tags = tagsIn(tables.find(({ name }) => name === table));
    return { table, tags, measures: own, select: [...tags, ...own.map(({ field }) => field)], where, top };
  });
  const result = askAbout(loadChart, { parts, period, points });

  const unsplit = seriesTags(main).filter(({ name }) => !state.split.includes(name));
  const mayMislead = unsplit.length > 0 && measures.some(({ field }) => /\bLAST\s*\(/i.test(field));
  const draw = (answer) => {
    const { range, seconds, answers, lines, end } = answer;
    const rankedBy = answers.filter(({ hasMore }) => hasMore).map((each) => each.measures[0].label);
    const pick = (pairs) => change({ where: narrowed(state.where, pairs) });
    return [
      warningsOf({ warnings: notes(answer) }),
      mayMislead && message("warning", "Where a line has several series, its last value is that of one of them, and not their sum. ",
        `To see each, split by ${unsplit.map(({ short_name }) => short_name).join(", ")}.`),
      !lines.length ? nothing(answers.find(({ reason }) => reason) ?? { reason: "There is nothing to draw." }) : [
        chart({ lines, range, tags: tagsIn(main), bucket: seconds * 1000, zoom: showRange }),
        legend({
          lines, end, tags: tagsIn(main), sort: state.sort, pick,
          note: rankedBy.length > 0 && `These are the top ${top} by ${rankedBy.join(", and by ")}; there are more.`,
        }),
      ],
    ];
  };
  const { range, seconds } = result.value ?? {};
  return {
    range, subtitle: seconds && `a point every ${lengthInWords(seconds)}`, body: answered(result, draw),
    command: seconds && parts.map((part) => command({ ...overTime(part, seconds), period })).join("\n"),
  };
}
