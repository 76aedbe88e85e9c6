// Stored values, written so that no two different ones look alike.

import { h } from "./dom.js";
import { preciseTime } from "./format.js";

const ABSENT = "–";
const WIDE = 30, LONG = 100;
const INVISIBLE = /(?! )[\p{C}\p{Z}]/gu;

const escaped = (character) => character.split("").map((unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`).join("");

function asJson(value) {
  if (typeof value === "string") return JSON.stringify(value).replace(INVISIBLE, escaped);
  if (Array.isArray(value)) return `[${value.map(asJson).join(", ")}]`;
  if (value && Object.getPrototypeOf(value) === Object.prototype) {
    return `{${Object.entries(value).map(([key, item]) => `${asJson(key)}: ${asJson(item)}`).join(", ")}}`;
  }
  return String(value);
}

// Text gets quotes only where it could be misread without them.
export function inWords(value) {
  if (value === undefined) return ABSENT;
  const isPlain = typeof value === "string" && !/^$|^[ "[]| $|  |^–$/.test(value) && value.search(INVISIBLE) < 0;
  return isPlain ? value : asJson(value);
}

// Wide text wraps, so that it doesn't push the numbers out of sight. A long value unfolds on a click.
export function cell(value) {
  if (value === undefined) return h("span", { class: "soft absent", title: "The row has no such value" }, ABSENT);
  const text = inWords(value);
  if (text.length <= LONG) return text.length <= WIDE || typeof value !== "string" ? text : h("span", { class: "wraps" }, text);
  return h("details", { class: "long" }, h("summary", {}, h("span", {}, `${text.slice(0, LONG / 2)} … ${text.slice(-LONG / 4)}`)), h("div", {}, text));
}

export function timeCell(microseconds) {
  const rest = Number(BigInt(microseconds) % 1000n);
  return preciseTime(Number(BigInt(microseconds) / 1000n)) + (rest ? String(rest).padStart(3, "0") : "");
}

// A column may be called "constructor", which every object seems to have.
export const valueIn = (row, key) => Object.hasOwn(row, key) ? row[key] : undefined;
