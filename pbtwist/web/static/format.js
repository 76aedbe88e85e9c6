// Times and numbers as the page writes them. Times are in milliseconds.

import { now } from "./api.js";

let isUtc = false;

export function setZone(zone) {
  isUtc = zone === "utc";
}

// How far the shown zone is ahead of UTC at that time.
export const offsetAt = (time) => isUtc ? 0 : -new Date(time).getTimezoneOffset() * 60_000;

// "UTC+05:30"
export function zoneAt(time) {
  const offset = offsetAt(time);
  return offset ? `UTC${offset < 0 ? "-" : "+"}${new Date(Math.abs(offset)).toISOString().slice(11, 16)}` : "UTC";
}

// "2026-05-17 14:30:00.000"
export const preciseTime = (time) => new Date(time + offsetAt(time)).toISOString().slice(0, -1).replace("T", " ");

// "2026-05-17 14:30:00"
export const dateTime = (time) => preciseTime(time).slice(0, -4);

// Reads "2026-05-17T14:30:00" as a time in the shown zone.
export const parseDateTime = (text) => Date.parse(isUtc ? `${text}Z` : text);

// "5 min", in the largest unit that divides it.
export function lengthInWords(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]].find(([size]) => seconds % size === 0);
  return `${seconds / size} ${unit}`;
}

// "5 min", rounded down to the largest unit of which there are two.
export function roughly(milliseconds) {
  const seconds = Math.max(0, milliseconds / 1000);
  const [size, unit] = [[86400, "days"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

export const ago = (time) => `${roughly(now() - time)} ago`;

// "1,234,567.125", with every digit of a number or a BigInt.
export const exact = (value) => String(value).replace(/^-?\d{5,}(?![\d.]*e)/, (whole) => whole.replace(/\B(?=(\d{3})+$)/g, ","));

const PREFIXES = ["", "k", "M", "G", "T", "P", "E"];

// "1.23 Gb/s", or without a unit "1.23 G".
export function short(value, unit = "", digits = 4) {
  const number = Number(Number(value).toPrecision(digits));
  const size = Math.abs(number);
  const join = (figure, suffix) => suffix ? `${figure} ${suffix}` : String(figure);
  if (!Number.isFinite(number) || number === 0) return join(number, unit);
  if (size >= 1e21 || size < 1e-4) return join(number.toExponential().replace("+", ""), unit);
  const power = Math.max(0, Math.floor(Number(size.toExponential().split("e")[1]) / 3));
  return join(Number((number / 1000 ** power).toPrecision(digits)), PREFIXES[power] + unit);
}

export const counted = (count, noun) => `${exact(count)} ${noun}${count === 1 ? "" : "s"}`;
