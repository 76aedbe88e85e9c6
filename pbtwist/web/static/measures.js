// What a chart draws: columns, each with a function, and typed expressions.

import { columnOf, isChartable, seriesTags } from "./catalogue.js";
import { h } from "./dom.js";
import { applicable } from "./filters.js";
import { choice, Mistake } from "./parts.js";
import { change } from "./state.js";
import { isCounter, statedUnit, unitOf } from "./units.js";

const FUNCTIONS = [
  ["BITS", "Bits per second"], ["RATE", "Rate per second"], ["INCREASE", "Increase"], ["AVG", "Average"], ["LAST", "Last value"],
  ["MIN", "Minimum"], ["MAX", "Maximum"], ["P50", "Median"], ["P95", "95th percentile"], ["P99", "99th percentile"], ["SUM", "Sum"],
  ["COUNT", "Count"],
];
const MEANS = ["BITS", "RATE", "AVG"]; // Over the whole range, these give a line's true mean.
const AMOUNTS = ["BITS", "RATE", "INCREASE", "SUM", "COUNT"]; // Their axis starts at zero.
const BITS_IN = { "b/s": "", "kb/s": " / 1e3", "Mb/s": " / 1e6", "Gb/s": " / 1e9" };

const usualFunction = (column) => !isCounter(column) ? "AVG" : unitOf(column) === "B" ? "BITS" : "RATE";

function unitWith(fn, column) {
  const unit = unitOf(column);
  return { BITS: "b/s", RATE: unit.includes("/") ? `${unit} each second` : `${unit}/s`, COUNT: "" }[fn] ?? unit;
}

// The sum of ports' `rx_kbps` looks like their total traffic, and is that times the reports in a bucket.
function sumCaution(column) {
  const adds = `The sum of ${column.short_name} adds up every reading in a bucket`;
  if (isCounter(column)) return `${adds}. If it is a counter, its Increase is the amount.`;
  return /\/s$|^[%W]$/.test(unitOf(column)) && `${adds}, so it grows with the bucket, and is not the total at any moment.`;
}

// Junos keeps inbound and outbound in two tables of one type, so a chart's columns may come from several.
function find(tables, main, name) {
  const table = [main, ...tables].find((each) => each.stat_name === main.stat_name && columnOf(each, name));
  return { table, column: table && columnOf(table, name) };
}

// Each measure is {table, field, key, label, unit, isMean, fromZero, caution}. `key` is what the answer calls `field`.
export function measuresOf(state, tables, main) {
  const found = state.column.map((name, place) => ({ name, fn: state.fn[place] ?? "AVG", ...find(tables, main, name) }));
  const columns = found.map(({ name, fn, table, column }) => {
    if (!column) throw new Mistake(`There is no column ${name}.`);
    const field = fn === "BITS" ? `RATE(${column.short_name}) * 8` : `${fn}(${column.short_name})`;
    const place = found.some((other) => other.table !== main) ? `${table.name.split(".").at(-1)} › ` : "";
    const isTwice = found.some((other) => other.column === column && other.fn !== fn);
    const title = place + column.short_name;
    return {
      table: table.name, field, key: field, title, label: isTwice ? `${title} (${fn.toLowerCase()})` : title,
      unit: unitWith(fn, column), isMean: MEANS.includes(fn), fromZero: AMOUNTS.includes(fn), caution: fn === "SUM" && sumCaution(column),
    };
  });
  const formulas = state.formula.map((text) => {
    if (!/\w\s*\(/.test(text)) throw new Mistake(`“${text}” needs a function around each column, as in RATE(a) + RATE(b) or AVG(a) * 100.`);
    const field = text.trim(), alias = field.match(/\sAS\s+"?(.+?)"?$/i)?.[1], key = alias ?? field;
    return { table: main.name, field, key, title: key, label: key, unit: alias ? statedUnit(alias) : "", fromZero: /RATE|INCREASE/i.test(field) };
  });
  const all = [...columns, ...formulas];
  return all.filter((one, place) => place === all.findIndex((other) => other.table === one.table && other.field === one.field));
}

const functionsOf = (state) => state.column.map((_, place) => state.fn[place] ?? "AVG");

function without(state, keeps) {
  return { column: state.column.filter((_, place) => keeps(place)), fn: functionsOf(state).filter((_, place) => keeps(place)) };
}

// The changes that show a table from the start.
export function opening(state, table) {
  const split = table.name === state.table && state.split.length ? state.split : seriesTags(table).map(({ name }) => name);
  return { table: table.name, column: [], fn: [], formula: [], split, where: applicable(state.where, table), sort: "", rows: undefined, first: undefined };
}

// Says whether the present chart's tags and filters make sense for this table too.
export function canJoin(state, main, table) {
  return Boolean(main) && state.column.length + state.formula.length > 0 && table.stat_name === main.stat_name &&
    state.split.every((name) => columnOf(table, name)) && applicable(state.where, table).length === state.where.length;
}

// The changes for a click on a number. It joins a chart of its own unit, with that chart's function, and otherwise starts
// another, unless `joins`. A number that is one of several leaves the chart.
export function choosing(state, tables, table, column, joins) {
  const main = tables.find(({ name }) => name === state.table);
  if (state.column.includes(column.name) && !joins) {
    const leaves = !state.show && new Set(state.column).size + state.formula.length > 1;
    return leaves ? without(state, (place) => state.column[place] !== column.name) : { show: "" };
  }
  if (canJoin(state, main, table)) {
    const isAlike = (other) => other && unitOf(column) && unitOf(other) === unitOf(column) && isCounter(other) === isCounter(column);
    const alike = state.column.findLastIndex((name) => isAlike(find(tables, main, name).column));
    const fn = state.column.includes(column.name) ? "MAX" : functionsOf(state)[alike] ?? usualFunction(column);
    if (joins || alike >= 0) return { column: [...state.column, column.name], fn: [...functionsOf(state), fn], show: "" };
  }
  return { ...opening(state, table), column: [column.name], fn: [usualFunction(column)], show: "" };
}

function suggestions(table) {
  const numbers = table.columns.filter(isChartable);
  const octets = numbers.filter((column) => usualFunction(column) === "BITS").map(({ short_name }) => short_name);
  const speed = numbers.find((column) => /speed|bandwidth/i.test(column.short_name) && unitOf(column) in BITS_IN);
  const use = (name) => `RATE(${name}) * 8${BITS_IN[unitOf(speed)]} / LAST(${speed.short_name}) * 100 AS ${name}_utilisation_percent`;
  return [...(speed ? octets.map(use) : []), ...(octets.length > 1 ? [`(RATE(${octets[0]}) + RATE(${octets[1]})) * 8 AS total_bps`] : [])];
}

export function measureControls(state, tables, main) {
  const remove = (name, changes) =>
    h("button", { type: "button", class: "remove", "aria-label": `Remove ${name}`, onclick: () => change(changes) }, "×");
  const column = (name, place) => {
    const shown = name.split(".").slice(state.column.every((each) => columnOf(main, each)) ? -1 : -2).join(" › ");
    const { column: found } = find(tables, main, name);
    const offered = FUNCTIONS.filter(([fn]) => fn !== "BITS" || !found || ["B", ""].includes(unitOf(found)));
    return h("span", { class: "measure" }, h("b", { title: name }, shown),
      choice(`Function of ${shown}`, functionsOf(state)[place], offered, (fn) => change({ fn: functionsOf(state).with(place, fn) })),
      remove(shown, without(state, (other) => other !== place)));
  };
  // The box after the last expression adds one.
  const formula = (text, place) => {
    const onsubmit = (event) => {
      event.preventDefault();
      change({ formula: state.formula.toSpliced(place, 1, event.target.elements.formula.value.trim()).filter(Boolean) });
    };
    return h("form", { class: text ? "measure formula" : "measure formula new", onsubmit },
      h("input", {
        name: "formula", value: text, list: "formulas", autocomplete: "off", spellcheck: "false", "aria-label": text ? "Expression" : "New expression",
        placeholder: "+ expression, as RATE(a) / LAST(b)", onchange: (event) => event.target.form.requestSubmit(),
      }),
      text && remove("the expression", { formula: state.formula.toSpliced(place, 1) }));
  };
  return h("div", { id: "measures", class: "controls" }, h("span", { class: "label" }, "Draw"),
    state.column.map(column), [...state.formula, ""].map(formula),
    h("datalist", { id: "formulas" }, suggestions(main).map((value) => h("option", { value }))));
}
