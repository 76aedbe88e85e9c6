// A chart's lines: their names, their looks, and the figures that sum them up.
//
// A line is {measure, tags, points}, and a point is {from, to, value, isPartial}. `tags` are the values that name the line.

import { inWords } from "./cells.js";

const COLOURS = 10;
const DASHES = [undefined, "7 4", "1.5 3.5", "11 3 2 3", "16 7"];

export const groupId = (tags) => JSON.stringify(tags.map(inWords));

const hash = (text) => [...text].reduce((sum, character) => Math.imul(sum ^ character.codePointAt(0), 16777619) >>> 0, 2166136261);

// Gives each id a place of its own. That follows from the ids alone, so a link gives the same colours, and it seldom
// changes when another id comes or goes.
function places(ids) {
  const size = [1, 3, 5].find((most) => ids.length <= most) ?? Math.ceil(ids.length / COLOURS) * COLOURS;
  const taken = [];
  for (const id of ids.toSorted()) {
    let place = hash(id) % size;
    while (taken[place] !== undefined) place = (place + 1) % size;
    taken[place] = id;
  }
  return taken;
}

const dash = (number) => number < DASHES.length ? DASHES[number] : `${4 + 5 * (number % 3)} 3${" 2 3".repeat(Math.floor(number / 3) + 1)}`;

// A colour stands for a group and a dash for a measure, so that a port's inbound and outbound look related. No two lines
// on one axis look the same.
export function styled(lines) {
  const groups = [...new Set(lines.map(({ tags }) => groupId(tags)))], measures = [...new Set(lines.map(({ measure }) => measure))];
  const placed = places(groups), rounds = Math.ceil(placed.length / COLOURS);
  return lines.map((line) => {
    const group = groupId(line.tags), { measure } = line;
    const onAxis = measures.filter(({ unit }) => unit === measure.unit).indexOf(measure);
    const place = groups.length > 1 ? placed.indexOf(group) : measures.indexOf(measure);
    const number = Math.floor(place / COLOURS) + (groups.length > 1 ? onAxis * rounds : 0);
    const id = `${measure.table} ${measure.key} ${group}`;
    return { ...line, ...figures(line), id, colour: `var(--line-${place % COLOURS})`, dash: dash(number) };
  });
}

// A bucket that is cut short or still filling would drag a sum down, so it counts only if the line has no other.
function figures({ measure, overall, points }) {
  const numbers = points.filter(({ value }) => Number.isFinite(Number(value)));
  const whole = numbers.filter(({ isPartial }) => !isPartial);
  const counted = whole.length ? whole : numbers;
  const values = counted.map(({ value }) => typeof value === "string" ? Number(value) : value).sort((a, b) => a < b ? -1 : Number(a > b));
  return {
    mean: measure.isMean ? overall : values.reduce((sum, value) => sum + Number(value) / values.length, 0),
    p95: values[Math.ceil(values.length * 95 / 100) - 1], max: values.at(-1), last: counted.at(-1),
  };
}

// Sorts the tags' places into those in which lines differ, and those that all share. `name` leaves the shared ones out.
export function naming(lines, tags) {
  const differs = (place) => lines.some((line) => inWords(line.tags[place]) !== inWords(lines[0].tags[place]));
  const telling = [...tags.keys()].filter(differs), shared = [...tags.keys()].filter((place) => !differs(place));
  const hasMeasures = !telling.length || lines.some(({ measure }) => measure !== lines[0].measure);
  const name = (line) => [...telling.map((place) => inWords(line.tags[place])), ...(hasMeasures ? [line.measure.label] : [])].join(" · ");
  return { telling, shared, name };
}

// The time that a line usually takes from one point to the next.
export function usualStep({ points }) {
  const steps = points.slice(1).map((point, place) => point.to - points[place].to).sort((a, b) => a - b);
  return steps[steps.length >> 1] ?? 0;
}
