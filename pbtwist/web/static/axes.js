// Where a chart's ticks go, and what they say.

import { dateTime, offsetAt, preciseTime, zoneAt } from "./format.js";
import { rounded } from "./units.js";

const SECOND = 1000, MINUTE = 60 * SECOND, HOUR = 60 * MINUTE, DAY = 24 * HOUR;
const STEPS = [
  1, 10, 100, 500, ...[1, 2, 5, 10, 15, 30].flatMap((count) => [count * SECOND, count * MINUTE]),
  ...[1, 2, 3, 6, 12].map((count) => count * HOUR), ...[1, 2, 7, 14].map((count) => count * DAY),
].sort((a, b) => a - b);

const multiples = (step, low, high) =>
  Array.from({ length: Math.floor(high / step) - Math.ceil(low / step) + 1 }, (_, place) => (Math.ceil(low / step) + place) * step);

// Returns up to `most` of {time, label, below}. The axis is in real time, so it runs on when clocks go back, and only the
// labels repeat. The date and the zone are written where they change.
export function timeTicks([from, to], most) {
  const least = (to - from) / most;
  const step = STEPS.find((each) => each >= least) ?? Math.ceil(least / DAY) * DAY;
  const offset = offsetAt(from);
  const times = multiples(step, from + offset - HOUR * (step > HOUR), to + offset + HOUR * (step > HOUR))
    .map((local) => local - (step > HOUR ? offsetAt(local - offset) : offset)).filter((time) => time >= from && time <= to);
  const date = (time) => dateTime(time).split(" ")[0];
  const clock = (time) => preciseTime(time).split(" ")[1].slice(0, step < SECOND ? 12 : step < MINUTE ? 8 : 5);
  return times.map((time, place) => {
    const isNew = (part) => !place || part(time) !== part(times[place - 1]);
    const below = [step < DAY && isNew(date) && date(time), isNew(zoneAt) && zoneAt(time)].filter(Boolean);
    return { time, label: step < DAY ? clock(time) : date(time), below };
  });
}

// Returns round values from below `low` to above `high`, as {value, label}.
export function valueTicks(low, high, unit) {
  const size = Math.max(Math.abs(low), Math.abs(high));
  if (high - low <= Math.max(size * 1e-9, 1e-300)) [low, high] = size > 1e-290 ? [low - size / 10, high + size / 10] : [0, 1];
  const rough = high / 5 - low / 5, power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((count) => count * power >= rough) * power;
  const digits = Math.max(1, Math.ceil(Math.log10(Math.max(size, step) / step)) + 2);
  const first = Math.floor(low / step), count = Math.ceil(high / step) - first + 1;
  return Array.from({ length: count }, (_, place) => (first + place) * step).map((value) => ({ value, label: rounded(value, unit, digits) }));
}
