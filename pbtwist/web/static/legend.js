// The table under a chart, which names each line and sums it up.

import { inWords } from "./cells.js";
import { highlight, swatch } from "./chart.js";
import { h } from "./dom.js";
import { dateTime } from "./format.js";
import { naming, usualStep } from "./lines.js";
import { table } from "./parts.js";
import { inFull, rounded } from "./units.js";

const figure = (value, { measure }) => value !== undefined && h("span", { title: inFull(value, measure.unit) }, rounded(value, measure.unit));

// `end` is the time up to which lines should run. `pick` is given the [tag, value] pairs that single out a line.
export function legend({ lines, end, tags, sort, pick, note }) {
  const { telling, shared, name } = naming(lines, tags);

  const label = (line) => {
    const pairs = telling.map((place) => [tags[place], line.tags[place]]).filter(([, value]) => value !== undefined);
    return pick && pairs.length
      ? h("button", { type: "button", title: "Show only this", onclick: () => pick(pairs) }, swatch(line), h("span", {}, name(line)))
      : h("div", {}, swatch(line), h("span", {}, name(line)));
  };
  // The last value of a line that has stopped must not pass for a present one.
  const last = (line) => {
    const { value, from, to, isPartial } = line.last;
    const hasStopped = end - to > 3 * Math.max(usualStep(line), to - from);
    return [figure(value, line), hasStopped ? h("small", {}, `at ${dateTime(from)}`) : isPartial && h("small", {}, "part of a bucket")];
  };
  const number = (id, title, hint, by = (line) => line[id], cell = (line) => figure(by(line), line)) =>
    ({ id, title, hint, number: true, class: id, by, cell });
  const hasOverall = lines.some(({ measure, overall }) => !measure.isMean && overall !== undefined);
  const columns = [
    { id: "line", title: telling.map((place) => tags[place]).join(" · ") || "Line", class: "name", by: name, cell: label },
    ...(hasOverall ? [number("overall", "Whole range", "The function over the whole range, by which the lines are ranked")] : []),
    number("mean", "Mean", "For a rate or an average, that of the whole range; otherwise the mean of the points"),
    number("p95", "95th", "The 95th percentile of the points"),
    number("max", "Max", "The highest point"),
    number("last", "Last", "The last point whose bucket is complete", (line) => line.last.value, last),
  ];
  // With several measures, those of one group stay together until the user sorts.
  const isOneMeasure = lines.every(({ measure }) => measure === lines[0].measure);
  const order = columns.some(({ id }) => id === sort.replace(/^-/, "")) ? sort : !isOneMeasure ? "" : hasOverall ? "-overall" : "-mean";
  const attributes = ({ id }) => ({ key: id, onpointerenter: () => highlight(id), onpointerleave: () => highlight(undefined) });
  const common = shared.map((place) => `${tags[place]} = ${inWords(lines[0].tags[place])}`).join(", ");
  return h("div", { id: "legend" },
    h("p", { class: "soft" }, note && `${note} `, common && `${lines.length > 1 ? "All these lines have" : "This line has"} ${common}.`),
    table(columns, lines, { sort: order, attributes }));
}
