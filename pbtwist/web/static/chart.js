// Draws lines over time, with a plot for each unit. The pointer shows exact values, and a drag zooms.

import { timeTicks, valueTicks } from "./axes.js";
import { h, redraw } from "./dom.js";
import { dateTime, preciseTime, zoneAt } from "./format.js";
import { naming, usualStep } from "./lines.js";
import { inFull } from "./units.js";

const TOP = 10, RIGHT = 12, BOTTOM = 52, LETTER = 7; // These are in pixels.
const LEAST_DRAG = 8;
const MOST_IN_TIP = 8;
const LARGEST = 1e307; // An axis must reach beyond its values, and doubles end soon after this.

let width = 0;
let pointer; // {unit, x, y, dragFrom}, in the pixels of that unit's plot.
let highlighted;

const resizes = new ResizeObserver((entries) => {
  const measured = entries.findLast(({ target }) => target.isConnected)?.contentRect.width;
  for (const { target } of entries) if (!target.isConnected) resizes.unobserve(target);
  if (measured && measured !== width) requestAnimationFrame(() => { width = measured; redraw(); });
});

export function highlight(id) {
  highlighted = id;
  redraw();
}

addEventListener("hashchange", () => { pointer = highlighted = undefined; }, true);

export const swatch = ({ colour, dash }) => h("svg", { class: "swatch", width: 30, height: 10, "aria-hidden": "true" },
  h("path", { d: "M0 5H30", stroke: colour, "stroke-dasharray": dash }));

// A silence much longer than the line's usual step breaks it, as does a value that is no number. A point that stands alone
// gets a dot, and the way to a partial bucket is faint.
function strokes(line, spots, bucket) {
  const longest = 3 * Math.max(usualStep(line), bucket);
  const joins = (a, b) => a && b && Number.isFinite(a.y + b.y) && b.point.to - a.point.to <= longest;
  const at = ({ x, y }) => `${x.toFixed(1)} ${y.toFixed(1)}`;
  const paths = { solid: "", faint: "", dots: "" };
  let drawing;
  spots.forEach((spot, place) => {
    const before = spots[place - 1];
    const kind = joins(before, spot) && (before.point.isPartial || spot.point.isPartial ? "faint" : "solid");
    if (kind) paths[kind] += `${kind === drawing ? "" : `M${at(before)}`}L${at(spot)}`;
    else if (Number.isFinite(spot.y) && !joins(spot, spots[place + 1])) paths.dots += `M${at(spot)}h0`;
    drawing = kind;
  });
  return Object.entries(paths).map(([kind, d]) => d && h("path", { class: kind, d, "stroke-dasharray": kind !== "dots" && line.dash }));
}

// Pointing redraws the page many times a second, so where everything goes is worked out once for each answer and width.
const layouts = new WeakMap();

function layOut(all, [from, to], bucket) {
  if (layouts.get(all)?.width === width) return layouts.get(all);
  const byUnit = [...Map.groupBy(all, ({ measure }) => measure.unit)];
  const height = byUnit.length > 1 || width < 600 ? 250 : 340;
  const numberOf = ({ value }) => Number.isFinite(Number(value)) ? Math.max(-LARGEST, Math.min(LARGEST, Number(value))) : NaN;
  const axes = byUnit.map(([unit, lines]) => {
    const values = lines.flatMap(({ points, measure }) => [...points.map(numberOf), measure.fromZero ? 0 : NaN]).filter(Number.isFinite);
    return { unit, lines, ticks: valueTicks(values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b)), unit) };
  });
  const left = 12 + LETTER * Math.max(4, ...axes.flatMap(({ ticks }) => ticks.map(({ label }) => label.length)));
  const x = (time) => left + (time - from) / (to - from) * (width - left - RIGHT);
  const plots = axes.map(({ unit, lines, ticks }) => {
    const [low, high] = [ticks[0].value, ticks.at(-1).value];
    const y = (value) => TOP + (high - value) / (high - low) * (height - TOP - BOTTOM);
    const traces = lines.map((line) => {
      const spots = line.points.map((point) => ({ line, point, x: x((point.from + point.to) / 2), y: y(numberOf(point)) }));
      return { line, spots, paths: strokes(line, spots, bucket) };
    });
    return { unit, ticks, y, traces };
  });
  const timeAt = (pixel) => from + (pixel - left) / (width - left - RIGHT) * (to - from);
  return layouts.set(all, { width, height, left, x, timeAt, plots }).get(all);
}

// Returns the point nearest to the pointer, and then those of other lines at its time, the nearest first.
function pointedAt(traces) {
  const distance = ({ x, y }) => Math.hypot(3 * (x - pointer.x), y - pointer.y);
  const spots = traces.flatMap((trace) => trace.spots).filter(({ y }) => Number.isFinite(y));
  const nearest = spots.reduce((best, spot) => distance(spot) < distance(best) ? spot : best);
  return spots.filter(({ point }) => point.from === nearest.point.from).sort((a, b) => distance(a) - distance(b));
}

// In a large number, the digits after the point are all there, but mustn't hide its size.
const faintFraction = (text) => text.split(/(?<=,\d{3})(\.\d+)/).map((part, place) => place === 1 ? h("small", {}, part) : part);

function tip(spots, name, unit) {
  const [{ point: { from, to, isPartial }, x }] = spots;
  const sameDay = dateTime(from).slice(0, 10) === dateTime(to).slice(0, 10);
  const when = from === to ? preciseTime(from).replace(/\.000$/, "") : `${dateTime(from)} – ${dateTime(to).slice(sameDay ? 11 : 0)}`;
  const row = (spot) => h("div", { class: spot === spots[0] ? "nearest" : undefined },
    swatch(spot.line), h("span", {}, name(spot.line)), h("b", {}, faintFraction(inFull(spot.point.value, unit))));
  const side = width < 600 ? "left: 0; right: 0; top: 100%" : x < width / 2 ? `left: ${x + 16}px` : `right: ${width - x + 16}px`;
  return h("div", { class: "tip", role: "tooltip", style: side },
    h("p", {}, `${when} ${zoneAt(from)}`, isPartial && h("em", {}, " · part of a bucket")),
    spots.slice(0, MOST_IN_TIP).sort((a, b) => a.y - b.y).map(row),
    spots.length > MOST_IN_TIP && h("p", {}, `and ${spots.length - MOST_IN_TIP} more`));
}

function handlers(unit, { left, timeAt }, zoom) {
  const move = (event, dragFrom) => {
    const box = event.currentTarget.getBoundingClientRect();
    const x = Math.max(left, Math.min(width - RIGHT, event.clientX - box.left));
    pointer = { unit, x, y: event.clientY - box.top, dragFrom: dragFrom === true ? x : dragFrom };
    redraw();
  };
  const leave = () => { pointer = undefined; redraw(); };
  return {
    onpointermove: (event) => move(event, pointer?.dragFrom),
    onpointerdown: (event) => {
      event.currentTarget.setPointerCapture(event.pointerId);
      move(event, zoom && event.button === 0 ? true : undefined);
    },
    onpointerup: (event) => {
      const { dragFrom, x } = pointer ?? {};
      move(event);
      if (!(Math.abs(x - dragFrom) >= LEAST_DRAG)) return;
      const [from, to] = [Math.min(x, dragFrom), Math.max(x, dragFrom)].map(timeAt);
      zoom(Math.floor(from / 1000) * 1000, Math.ceil(to / 1000) * 1000);
    },
    onpointerleave: (event) => event.pointerType === "touch" || leave(), // After a tap, the values stay to be read.
    onpointercancel: leave,
  };
}

function plot({ unit, ticks, y, traces }, layout, { range, zoom }, name) {
  const { height, left, x } = layout, bottom = height - BOTTOM;
  const isPointed = pointer?.unit === unit, isDragged = isPointed && Math.abs(pointer.x - pointer.dragFrom) >= LEAST_DRAG;
  const spots = isPointed && !isDragged ? pointedAt(traces) : [];
  const strong = spots[0]?.line.id ?? highlighted;
  const valueTick = ({ value, label }) => h("g", {},
    h("path", { d: `M${left} ${Math.round(y(value)) + 0.5}H${width - RIGHT}` }), h("text", { x: left - 8, y: y(value) + 4 }, label));
  const timeTick = ({ time, label, below }) => h("g", {},
    h("path", { d: `M${Math.round(x(time)) + 0.5} ${TOP}V${bottom + 4}` }),
    [label, ...below].map((text, row) => h("text", { x: Math.min(x(time), width - text.length * LETTER / 2), y: bottom + 18 + 15 * row }, text)));
  const trace = ({ line, paths }) =>
    h("g", { key: line.id, class: line.id === strong ? "line strong" : "line", stroke: line.colour }, paths);
  const labels = [...new Set(traces.map(({ line }) => line.measure.label))].join(", ");
  return h("div", { key: unit, class: "plot" },
    layout.plots.length > 1 && h("h2", {}, labels),
    h("svg", { width, height, role: "img", "aria-label": `Chart of ${labels}`, class: highlighted && "highlighting", ...handlers(unit, layout, zoom) },
      h("g", { class: "axis values" }, ticks.map(valueTick)),
      h("g", { class: "axis times" }, timeTicks(range, Math.max(2, (width - left) / 95)).map(timeTick)),
      traces.map(trace),
      spots.length > 0 && h("path", { class: "rule", d: `M${spots[0].x} ${TOP}V${bottom}` }),
      spots.slice(0, MOST_IN_TIP).map((spot) => h("circle", { cx: spot.x, cy: spot.y, r: 4, fill: spot.line.colour })),
      isDragged && h("rect", { x: Math.min(pointer.x, pointer.dragFrom), y: TOP, width: Math.abs(pointer.x - pointer.dragFrom), height: bottom - TOP })),
    spots.length > 0 && tip(spots, name, unit));
}

// `lines` come from `styled`. `range` and `bucket` are in milliseconds, and `zoom` is given the ends of a drag.
export function chart(options) {
  const { lines, tags, range, bucket = 0 } = options;
  const layout = width > 0 && layOut(lines, range, bucket), { name } = naming(lines, tags);
  const onmount = (node) => resizes.observe(node);
  return h("div", { id: "chart", onmount }, layout && layout.plots.map((each) => plot(each, layout, options, name)));
}
