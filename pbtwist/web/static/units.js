// Protobuf has no units, so they are read from names. A name that leaves any doubt gets none.

import { exact, short } from "./format.js";

// "ifInOctets" and "if_in_octets" both give " if in octets ". With `levels`, the names above it count too.
const wordsOf = (name, levels = 1) =>
  ` ${name.split(".").slice(-levels).join(" ").replace(/([a-z\d])([A-Z])/g, "$1 $2").toLowerCase().split(/[^a-z\d]+/).join(" ")} `;
const has = (words, choices) => new RegExp(` (${choices}) `).test(words);

const ENDINGS = {
  "bps": "b/s", "kbps": "kb/s", "mbps": "Mb/s", "gbps": "Gb/s", "pps": "packets/s", "percent|percentage|pct": "%", "dbm": "dBm",
  "(o?snr|loss|gain|margin|attenuation) db": "dB", "celsius": "°C", "watts": "W", "volts": "V", "hz": "Hz", "seconds|secs": "s",
  "ms|millis|msec": "ms", "usec|micros": "µs", "ns|nanos": "ns",
};
// The order matters: "packets_64_octets" counts packets, and "drop_bytes" counts bytes.
const THINGS = { "(packets|pkts)(\\d\\w*)?": "packets", "frames": "frames", "octets|bytes": "B", "errors": "errors", "drops|discards": "drops" };
const SCALES = "per|[kmg]|[kmg]i?b|kilo|mega|giga|deci|centi|milli|micro|nano|tenths?|hundredths?|x10+|0 0*1";
// Cisco's "five_seconds" is a percentage over that time, and "under_10_ms" is a count.
const WINDOWS = "(\\d+|one|five|ten|fifteen|thirty|sixty) (seconds|secs|ms|millis|msec|usec|micros|ns|nanos)";
const RATES = "rate|ratio|ps|secs?|seconds?|minutes?|time|(?!1sec)\\d+(s|sec|m|min)";
const STATISTICS = "cur|current|peak|avg|average|max|min|threshold";
const LEVELS = "size|free|used|usage|queued|limit|buffer|occupancy|depth|len|length|mtu|watermark|mark|burst|window|pending|backlog|" +
  "available|allocated|capacity|in (use|queue|flight|memory|cache)";
const TRAFFIC = "octets|in|out|rx|tx|ingress|egress|sent|send|receive|received|transmitted|drop|dropped|counters";
const WITH_PREFIX = /^(b\/s|B|B\/s|W|Hz|\/s|)$/;
const OF_THINGS = /^(packets|frames|errors|drops)/;

// The unit that a name ends with, as "speed_mbps" does. "Bps" may be bytes, or only a capital of camel case.
export function statedUnit(name) {
  const words = wordsOf(name);
  const ending = Object.keys(ENDINGS).find((choices) => new RegExp(` (${choices}) $`).test(words));
  return has(words, `${SCALES}|${WINDOWS}`) || name.endsWith("Bps") ? "" : ENDINGS[ending] ?? "";
}

function countedThing(words) {
  const thing = THINGS[Object.keys(THINGS).find((choices) => has(words, choices))];
  if (!thing || has(words, `${SCALES}|${WINDOWS}|${RATES}`)) return "";
  // With a size, as in "octets_65_to_127", it is packets that are counted. Without one, "dropped_packets_bytes" may be either.
  if (has(words, "octets|bytes") && /\d\d/.test(words) === (thing === "B")) return "";
  return has(words, "1sec") ? `${thing}/s` : thing;
}

export const unitOf = (column) => column.duration ? "s" : statedUnit(column.name) || countedThing(wordsOf(column.name));

// Vendors' formats don't mark their counters. The average of a counter is still true, and the rate of a level is not, so
// what may be a level is taken for one. "buffer_drops" is none.
export function isCounter(column) {
  const words = wordsOf(column.name), unit = unitOf(column);
  if (column.counter) return true;
  if (column.kinds.includes("double") || has(words, STATISTICS)) return false;
  if (has(words, LEVELS) && !has(words, "errors?|drops?|dropped|discards?")) return false;
  return ["packets", "frames", "errors", "drops"].includes(unit) ||
    (unit === "B" && has(wordsOf(column.name, words === " bytes " ? 2 : 1), TRAFFIC));
}

// "1.23 Gb/s", "4.5 k packets/s" or "25,000 Mb/s"
export function rounded(value, unit, digits = 4) {
  if (WITH_PREFIX.test(unit)) return short(value, unit, digits);
  const size = Math.abs(Number(value));
  const isPlain = !OF_THINGS.test(unit) && size >= 1e-4 && size < 1e15;
  return `${isPlain ? exact(Number(Number(value).toPrecision(digits))) : short(value, "", digits)} ${unit}`;
}

export const inFull = (value, unit) => `${exact(value)} ${unit}`.trim();
