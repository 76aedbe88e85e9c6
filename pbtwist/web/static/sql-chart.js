// Charts an answer of SQL: as lines if it has a column of times, and otherwise as bars.

import { inWords, valueIn } from "./cells.js";
import { chart } from "./chart.js";
import { h } from "./dom.js";
import { exact } from "./format.js";
import { legend } from "./legend.js";
import { groupId, styled } from "./lines.js";
import { message, table } from "./parts.js";
import { inFull, rounded, statedUnit } from "./units.js";

const MOST = 50;

export const isTime = ({ type }) => /^TIMESTAMP[A-Z_ ]*$/.test(type);
const isWhole = ({ type }) => /^(U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER)$/.test(type);
export const isNumeric = (column) => isWhole(column) || /^(FLOAT|DOUBLE|DECIMAL\([\d, ]+\))$/.test(column.type);

const valuesOf = (row, columns) => columns.map(({ name }) => valueIn(row, name));
const isFinite = (value) => value !== undefined && Number.isFinite(Number(value));

// Text names the lines. Whole numbers, such as a queue's, do so too, from the left and for as long as rows would collide.
function roles({ columns, rows }) {
  const times = columns.filter((column) => isTime(column) || column.type === "DATE"), numbers = columns.filter(isNumeric);
  const tags = columns.filter((column) => !times.includes(column) && !numbers.includes(column));
  const repeats = (own) => new Set(rows.map((row) => groupId(valuesOf(row, own)))).size < rows.length;
  const time = !tags.length || repeats(tags) ? times[0] : undefined; // With one row for each name, there are no lines to draw.
  const collides = () => repeats(time ? [time, ...tags] : tags);
  while (numbers.length > 1 && isWhole(numbers[0]) && (collides() || (!time && !tags.length))) tags.push(numbers.shift());
  return { time, tags, numbers, isAmbiguous: collides() };
}

function linesOf(rows, { time, tags, numbers }) {
  const measures = numbers.map(({ name }) => ({ key: name, label: name, unit: statedUnit(name) }));
  const timed = rows.map((row) => [Date.parse(valueIn(row, time.name)), row]).filter(([at]) => Number.isFinite(at)).sort(([a], [b]) => a - b);
  const lines = [...Map.groupBy(timed, ([, row]) => groupId(valuesOf(row, tags))).values()].flatMap((group) => measures.map((measure) => ({
    measure, tags: valuesOf(group[0][1], tags),
    points: group.map(([at, row]) => ({ from: at, to: at, value: valueIn(row, measure.key) })),
  }))).filter(({ points }) => points.some(({ value }) => isFinite(value)));
  const [from, to] = [timed[0]?.[0], timed.at(-1)?.[0]];
  return { lines: styled(lines.slice(0, MOST)), count: lines.length, range: from < to ? [from, to] : [from - 1000, to + 1000] };
}

function bars(rows, { tags, numbers }) {
  const shown = rows.slice(0, MOST);
  const bar = ({ name }) => {
    const unit = statedUnit(name), values = shown.map((row) => valueIn(row, name)).filter(isFinite).map(Number);
    const low = Math.min(0, ...values), span = Math.max(0, ...values) - low || 1;
    const cell = (row) => {
      const value = valueIn(row, name), number = Number(value);
      if (!isFinite(value)) return inWords(value);
      const style = `margin-left: ${100 * (Math.min(0, number) - low) / span}%; width: ${100 * Math.abs(number) / span}%`;
      return h("div", { title: inFull(value, unit) }, h("span", {}, rounded(value, unit)), h("div", {}, h("i", { style })));
    };
    return { title: name, class: "bar", cell };
  };
  const label = { title: tags.map(({ name }) => name).join(" · "), class: "name", cell: (row) => valuesOf(row, tags).map(inWords).join(" · ") };
  return [table([label, ...numbers.map(bar)], shown, { id: "bars" }), rows.length > MOST && h("p", { class: "soft" }, `These are the first ${MOST} rows.`)];
}

const worked = new WeakMap();

export function sqlChart(answer, sort) {
  if (!worked.has(answer)) {
    const found = roles(answer);
    worked.set(answer, { ...found, ...(found.time && linesOf(answer.rows, found)) });
  }
  const { time, tags, numbers, isAmbiguous, lines, count, range } = worked.get(answer);
  if (!numbers.length || lines?.length === 0) return h("p", { id: "nothing" }, "A chart needs a column with numbers.");
  if (!time) return bars(answer.rows, { tags, numbers });
  if (isAmbiguous) return message("warning", `Several rows have the same ${time.name} and the same text. Select what tells them apart, or group them.`);
  const names = tags.map(({ name }) => name);
  return [
    chart({ lines, tags: names, range }),
    legend({ lines, end: range[1], tags: names, sort, note: count > MOST && `These are the first ${MOST} of ${exact(count)} lines.` }),
  ];
}
