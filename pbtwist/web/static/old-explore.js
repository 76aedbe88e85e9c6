// One table: its controls, its chart and the rows beneath.

import * as api from "./old-api.js";
import { Chart } from "./old-chart.js";
import { $, element, fill, grid, localTime } from "./old-dom.js";
import { aggregate, apiTerms, command, parseFilter, range, shortTerms } from "./old-question.js";
import { change, isFixed, readState, showRange } from "./old-state.js";
import { isNumber } from "./old-tree.js";

const ROWS = 50;

const tagsOf = (table) => table.columns.filter((column) => column.index);
const shortName = (table, name) => table.columns.find((column) => column.name === name)?.short_name ?? name;

export function choose(table, column) {
  const state = readState();
  const keys = tagsOf(table).filter((tag) => tag.series && tag.name !== "Source").map((tag) => tag.name);
  const known = (name) => table.columns.some((each) => each.short_name === name);
  change({
    table: table.name,
    column: column?.name ?? "",
    fn: column?.counter ? "RATE" : "AVG",
    split: table.name === state.table && state.column ? state.split : keys.length ? keys : ["Source"],
    where: state.where.filter((filter) => known(filter.match(/^[\w.()@]*/)[0])),
  });
}

export class Explorer {
  #table;
  #range;
  #bucket = 60;

  constructor(report) {
    this.chart = new Chart($("chart"), $("legend"), { zoom: showRange, pick: (line) => this.#only(line) });
    for (const name of ["fn", "top", "points"]) $(name).onchange = () => change({ [name]: $(name).value });
    $("range").onchange = () => this.#chooseRange($("range").value).catch(report);
    $("from").onchange = $("to").onchange = () => {
      const [from, to] = [$("from"), $("to")].map((input) => Date.parse(input.value));
      if (from < to) showRange(from, to);
    };
    $("zoom-out").onclick = () => {
      const [from, to] = this.#range;
      showRange(from - (to - from) / 2, to + (to - from) / 2);
    };
    $("filter").onsubmit = (event) => {
      event.preventDefault();
      this.#addFilters([$("filter-tag").value + $("filter-sign").value + $("filter-value").value]);
      $("filter-value").value = "";
    };
    $("filter-value").onfocus = () => this.#suggest().catch(report);
    $("copy-link").onclick = () => copy(location.href);
    $("copy-command").onclick = () => copy(command(readState(), this.#table, this.#bucket));
    addEventListener("hashchange", () => { $("copied").hidden = true; });
  }

  async show(table, state, signal, isRefresh) {
    this.#table = table;
    this.#range = range(state, Date.now());
    if (!isRefresh) this.#drawControls(table, state);
    this.#drawTags(table, state);
    $("plot").ariaBusy = String(!isRefresh);
    try {
      const { lines, warnings } = state.column ? await this.#lines(table, state, signal) : { lines: [], warnings: [] };
      const rows = await this.#rows(table, state, lines, signal);
      const reason = warnings.find((warning) => warning.startsWith("No rows"));
      const others = warnings.filter((warning) => warning !== reason);
      const isEmpty = state.column ? !lines.length && !others.length : !rows.length;
      const nothing = isEmpty && await this.#whyNothing(table, rows, reason, signal);
      fill($("warnings"), others.map((warning) => element("p", { className: "warning" }, warning)));
      $("nothing").hidden = !nothing;
      if (nothing) fill($("nothing"), nothing);
      $("plot").hidden = !lines.length;
      $("subtitle").textContent = table.name + (lines.length ? ` · a point every ${duration(this.#bucket)}` : "");
      if (lines.length) await this.chart.draw(lines, this.#range, this.#bucket, !["AVG", "MIN", "MAX"].includes(state.fn), signal);
      drawRows(table, rows);
    } finally {
      if (!signal.aborted) $("plot").ariaBusy = "false";
    }
  }

  #drawControls(table, state) {
    $("title").textContent = state.column ? state.column.split(".").slice(-2).join(" › ") : table.display_name;
    $("subtitle").textContent = table.name;
    $("shape").hidden = !state.column;
    for (const name of ["fn", "top", "points"]) $(name).value = state[name];
    $("range").value = isFixed(state) ? "custom" : state.last;
    $("custom").hidden = !isFixed(state);
    [$("from"), $("to")].forEach((input, end) => {
      if (input !== document.activeElement) input.value = localTime(this.#range[end]).slice(0, 19);
    });
  }

  #drawTags(table, state) {
    const chip = (pressed, onclick, text, title) =>
      element("button", { type: "button", className: "chip", ariaPressed: String(pressed), onclick, title }, text);
    const toggle = (name, item) => () => {
      const items = readState()[name];
      change({ [name]: items.includes(item) ? items.filter((other) => other !== item) : [...items, item] });
    };
    fill($("split"), tagsOf(table).map((tag) => chip(state.split.includes(tag.name), toggle("split", tag.name), tag.short_name, tag.name)));
    fill($("terms"), state.where.map((filter) => {
      const { name, sign, value } = parseFilter(filter);
      const words = [...$("filter-sign").options].find((option) => option.value === sign).text;
      return chip(true, toggle("where", filter), `${name} ${words} ${value || '""'} ×`, `Remove ${filter}`);
    }));
    const tags = tagsOf(table).toSorted((a, b) => (a.name === "Source") - (b.name === "Source"));
    fill($("filter-tag"), tags.map((tag) => element("option", {}, tag.short_name)));
  }

  async #lines(table, state, signal) {
    const { points, bucket, warnings } = await api.series([
      ["table", table.name], ["from", this.#range[0]], ["to", this.#range[1]], ["top", state.top], ["points", state.points],
      ...state.split.map((tag, place) => ["select", `${tag} AS tag${place}`]),
      ["select", `${aggregate(state, state.column)} AS value`],
      ...shortTerms(state).map((term) => ["where", term]),
    ], signal);
    this.#bucket = bucket;
    const tagsAt = (point) => state.split.map((tag, place) => [shortName(table, tag), point[`tag${place}`]]);
    const groups = Map.groupBy(points.filter((point) => "value" in point), (point) => JSON.stringify(tagsAt(point)));
    // A name leaves out what all the lines share: a Junos sensor's name alone would fill the legend.
    const firsts = [...groups.values()].map((group) => tagsAt(group[0]));
    const tells = (_, place) => firsts.length === 1 || firsts.some((tags) => tags[place][1] !== firsts[0][place][1]);
    const lines = [...groups].map(([id, group]) => ({
      id,
      tags: tagsAt(group[0]),
      name: tagsAt(group[0]).filter(tells).map(([, value]) => value || "–").join(" · ") || "all",
      times: group.map((point) => point.time),
      values: group.map((point) => Number(point.value)),
    }));
    return { lines: lines.sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true })), warnings };
  }

  // The chart's last points usually hold enough rows, and then the rest of the range needn't be read again.
  async #rows(table, state, lines, signal) {
    const [from, to] = this.#range;
    const latest = Math.max(from, ...lines.map((line) => line.times.at(-2) ?? from));
    const since = (start) => api.query({
      table: table.name, start_time: `${start}000`, end_time: `${to}000`, where: apiTerms(state),
      select_fields: table.columns.map((column) => column.name), sort: 2, limit: ROWS,
    }, signal);
    const rows = await since(latest);
    return rows.length < ROWS && latest > from ? since(from) : rows;
  }

  async #whyNothing(table, rows, reason, signal) {
    const text = (words) => document.createTextNode(words);
    if (rows.length) return [text(reason ?? "None of these rows has this number.")];
    const span = await api.span(table.name, signal);
    if (!span || (span[0] >= this.#range[0] && span[1] <= this.#range[1])) return [text(reason ?? "No rows match.")];
    // Where the range itself is empty, the page says so in local time.
    const cause = reason?.startsWith("No rows in this time range meet") ? reason : "No rows match in this range.";
    const [first, last] = span.map((time) => localTime(time).slice(0, 19));
    return [
      text(`${cause} The table's are from ${first} to ${last}.`),
      element("button", { onclick: () => showSpan(span) }, "Show that range"),
    ];
  }

  async #chooseRange(choice) {
    if (choice === "custom") showRange(...this.#range);
    else if (choice === "all") showSpan(await api.span(this.#table.name) ?? this.#range);
    else change({ last: choice, from: "", to: "" });
  }

  async #suggest() {
    const [from, to] = this.#range;
    const path = [this.#table.name, "column-values", $("filter-tag").value].map(encodeURIComponent).join("/");
    const values = await api.get(`table/${path}?from=${from}&to=${to}`);
    fill($("values"), values.slice(0, 1000).map((value) => element("option", { value: String(value) })));
  }

  #only(line) {
    this.#addFilters(line.tags.filter(([, value]) => value).map(([tag, value]) => `${tag}==${value}`));
  }

  #addFilters(filters) {
    change({ where: [...new Set([...readState().where, ...filters])] });
  }
}

function showSpan([first, last]) {
  const margin = Math.ceil(Math.max(1000, (last - first) / 50));
  showRange(first - margin, last + margin);
}

function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]].find(([size]) => seconds % size === 0);
  return `${seconds / size} ${unit}`;
}

function drawRows(table, rows) {
  const columns = table.columns.filter(({ name }) => name !== "T" && name !== "UUID").toSorted((a, b) => b.index - a.index);
  const text = (value) => Array.isArray(value) ? `[${value.join(", ")}]` : String(value ?? "");
  const head = [{ title: "Time" }, ...columns.map((column) => ({ title: column.short_name, number: isNumber(column) }))];
  fill($("rows"), [grid(head, rows.map((row) => [localTime(Number(row.T) / 1000), ...columns.map(({ name }) => text(row[name]))]))]);
}

// It is shown and selected too, as a browser gives its clipboard only to localhost and https.
function copy(text) {
  $("copied").hidden = false;
  $("copied").textContent = text;
  getSelection().selectAllChildren($("copied"));
  navigator.clipboard?.writeText(text).catch(() => {});
}
