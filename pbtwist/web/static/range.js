// The range of time, and its controls.

import { ask } from "./answers.js";
import { now } from "./api.js";
import { loadSpan } from "./catalogue.js";
import { h } from "./dom.js";
import { dateTime, parseDateTime } from "./format.js";
import { choice, Mistake } from "./parts.js";
import { change } from "./state.js";

const UNITS = { s: 1, m: 60, h: 3600, d: 86400, w: 604800 };
const CHOICES = [
  ["5m", "Last 5 minutes"], ["10m", "Last 10 minutes"], ["1h", "Last hour"], ["6h", "Last 6 hours"], ["24h", "Last 24 hours"],
  ["7d", "Last 7 days"], ["30d", "Last 30 days"], ["all", "All time"], ["custom", "From … to …"],
];

const withMargin = ([first, last]) => {
  const margin = Math.ceil(Math.max(1000, (last - first) / 50));
  return [Math.max(0, first - margin), last + margin];
};

// Returns {from, to} in milliseconds, or {last} for a range that moves with the clock. A paused page's ends at `state.at`.
export function periodOf(state) {
  const isFixed = state.from && state.to;
  if (!isFixed && state.last === "all") return { last: "all" };
  const [, count, unit] = state.last.match(/^(\d+)([smhdw])$/) ?? [];
  const length = count * UNITS[unit] * 1000, end = state.at ? Date.parse(state.at) : now();
  const [from, to] = isFixed ? [Date.parse(state.from), Date.parse(state.to)] : [end - length, end];
  if (!Number.isFinite(from + to)) throw new Mistake("The link has a range of time that makes no sense.");
  if (from >= to) throw new Mistake("From must be before To.");
  return isFixed || state.at ? { from: Math.max(0, from), to: Math.max(1, to) } : { last: state.last, length };
}

// The period's first and last time, as of now.
export async function endsOf(period, table, signal) {
  if (period.last === "all") return withMargin(await loadSpan(table, signal) ?? [now(), now()]);
  const end = now();
  return period.last ? [Math.max(0, end - period.length), end] : [period.from, period.to];
}

// Asks a question that has a period. The past changes only when rows come late.
export const askAbout = (load, question, detail) =>
  ask(load, question, { detail, every: question.period.to < now() - 60_000 ? 30_000 : 2000 });

export function asState(from, to) {
  const iso = (time) => new Date(Math.max(0, Math.round(time))).toISOString();
  return { from: iso(from), to: iso(to) };
}

export const showRange = (from, to) => change(asState(from, to));
export const showSpan = (span) => showRange(...withMargin(span));

// `shown` is the range of the answer on the screen, if there is one.
export function rangeChoice(state, shown = [now() - 600_000, now()]) {
  const choose = (last) => last === "custom" ? showRange(...shown) : change({ last, from: "", to: "" });
  return choice("Time range", state.from && state.to ? "custom" : state.last, CHOICES, choose, (last) => `Last ${last}`);
}

export function rangeForm(state) {
  const [from, to] = [state.from, state.to].map(Date.parse), half = Math.abs(to - from) / 2;
  if (Number.isNaN(half)) return undefined;
  const typed = (time) => dateTime(time).replace(" ", "T");
  // An end that was not edited keeps its instant, which its text can't name in the hour that clocks repeat.
  const read = (input, old) => parseDateTime(input.value) === parseDateTime(typed(old)) ? old : parseDateTime(input.value);
  const onsubmit = (event) => {
    event.preventDefault();
    showRange(read(event.target.elements.from, from), read(event.target.elements.to, to));
  };
  const box = (name, label, time) =>
    h("input", { name, type: "datetime-local", step: 1, required: true, max: "9999-12-31T23:59:59", "aria-label": label, value: typed(time) });
  const button = (label, text, onclick) => h("button", { type: "button", "aria-label": label, title: label, onclick }, text);
  const widen = () => {
    const end = Math.max(to, Math.min(to + half, now()));
    showRange(end - 4 * half, end);
  };
  return h("form", { id: "ends", class: "controls", onsubmit },
    box("from", "From", from), box("to", "To", to), h("button", {}, "Apply"), h("span", { class: "gap" }),
    button("Earlier", "‹", () => showRange(from - half, to - half)), button("Later", "›", () => showRange(from + half, to + half)),
    button("Zoom out", "Zoom out", widen));
}
