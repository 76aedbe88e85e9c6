// Protobuf has no units, so they are read from names. A name that leaves any doubt gets none.

import { exact, short } from "./format.js";

// "ifInOctets" and "if_in_octets" both give " if in octets ".
const wordsOf = (name) => ` ${name.split(".").at(-1).replace(/([a-z\d])([A-Z])/g, "$1 $2").toLowerCase().split(/[^a-z\d]+/).join(" ")} `;
const has = (words, choices) => new RegExp(` (${choices}) `).test(words);

const ENDINGS = {
  "bps": "b/s", "kbps": "kb/s", "mbps": "Mb/s", "gbps": "Gb/s", "pps": "packets/s", "percent|percentage|pct": "%", "dbm": "dBm",
  "db": "dB", "celsius": "°C", "watts": "W", "volts": "V", "hz": "Hz", "seconds|secs": "s", "ms|millis|msec": "ms", "usec|micros": "µs",
  "ns|nanos": "ns",
};
// The order matters: "packets_64_octets" counts packets, and "drop_bytes" counts bytes.
const THINGS = { "packets|pkts": "packets", "frames": "frames", "octets|bytes": "B", "errors": "errors", "drops|discards": "drops" };
const DOUBTFUL = "per|rate|ratio|k|m|g|kilo|mega|giga";
const WITH_PREFIX = /^(b\/s|B|B\/s|W|Hz|\/s|)$/;
const OF_THINGS = /^(packets|frames|errors|drops)/;

// The unit that a name ends with, as "speed_mbps" does.
export function statedUnit(name) {
  const words = wordsOf(name);
  const ending = Object.keys(ENDINGS).find((choices) => new RegExp(` (${choices}) $`).test(words));
  return has(words, "per") ? "" : ENDINGS[ending] ?? "";
}

export function unitOf(column) {
  if (column.kinds.includes("decimal")) return "s"; // It is a Duration.
  const words = wordsOf(column.name);
  const thing = has(words, DOUBTFUL) ? "" : THINGS[Object.keys(THINGS).find((choices) => has(words, choices))] ?? "";
  return statedUnit(column.name) || (thing && has(words, "1sec") ? `${thing}/s` : thing);
}

// Vendors' formats don't mark their counters. If this guess is wrong, the rate comes with a warning.
export function isCounter(column) {
  const words = wordsOf(column.name), unit = unitOf(column);
  if (column.counter) return true;
  if (column.kinds.includes("double") || has(words, "cur|current|peak|avg|average|max|min|size|free|used|queued|limit")) return false;
  return ["packets", "frames", "errors", "drops"].includes(unit) ||
    (unit === "B" && has(words, "octets|in|out|rx|tx|sent|send|receive|received|transmitted|drop|dropped"));
}

// "1.23 Gb/s", "4.5 k packets/s" or "25,000 Mb/s"
export function rounded(value, unit, digits = 4) {
  if (WITH_PREFIX.test(unit)) return short(value, unit, digits);
  const size = Math.abs(Number(value));
  const isPlain = !OF_THINGS.test(unit) && size >= 1e-4 && size < 1e15;
  return `${isPlain ? exact(Number(Number(value).toPrecision(digits))) : short(value, "", digits)} ${unit}`;
}

export const inFull = (value, unit) => `${exact(value)} ${unit}`.trim();
