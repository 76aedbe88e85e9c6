// Calls to the collector, and its clock.

export const QUERY_SECONDS = 3600; // It is the collector that limits a query, by `query_timeout`.

export class NeedsToken extends Error {}
export class Unreachable extends Error {}

// A number with a fraction, and with more digits than a double holds.
class Decimal {
  constructor(digits) { this.digits = digits; }
  toString() { return this.digits; }
  valueOf() { return Number(this.digits); }
  toJSON() { return this.digits; }
}

const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.e+-]*/gi;
const MARK = "\0digits";

// A 64-bit counter has more digits than a JavaScript number, so it becomes a BigInt. Not every browser shows
// JSON.parse's reviver the digits that it read, so long numbers are wrapped beforehand.
export function parseExactly(text) {
  const wrap = (token) => {
    const isSafe = token.length < 16 || /^"|e/i.test(token) || (token.includes(".")
      ? String(Number(token)) === token.replace(/\.?0*$/, "") : Number.isSafeInteger(Number(token)));
    return isSafe ? token : JSON.stringify({ [MARK]: token });
  };
  const unwrap = (_, value) => {
    const digits = value?.[MARK];
    return typeof digits !== "string" ? value : digits.includes(".") ? new Decimal(digits) : BigInt(digits);
  };
  const wrapped = text.replace(STRING_OR_NUMBER, wrap);
  return JSON.parse(wrapped, wrapped.length === text.length ? undefined : unwrap);
}

export function signIn(token) {
  sessionStorage.setItem("token", token.trim());
}

const readText = async (response) => ({ text: await response.text() });

async function exchange(url, { signal, seconds, body, method, read = readText }) {
  const token = sessionStorage.getItem("token");
  const deadline = AbortSignal.timeout(seconds * 1000);
  try {
    const response = await fetch(url, {
      method: method ?? (body ? "POST" : "GET"), body: body && JSON.stringify(body),
      headers: token ? { Authorization: `Bearer ${token}` } : {},
      signal: signal ? AbortSignal.any([signal, deadline]) : deadline,
    });
    return { status: response.status, headers: response.headers, ...await (response.ok ? read : readText)(response) };
  } catch {
    signal?.throwIfAborted();
    throw new Unreachable(deadline.aborted ? `The collector gave no answer in ${seconds} seconds.` : "The collector does not answer.");
  }
}

// Returns {text, headers}. `path` is under /analytics, and a `body` is posted as JSON. `read(response)` may give something other than the text.
export async function request(path, { seconds = 20, ...options } = {}) {
  const answer = await exchange(`analytics/${path}`, { seconds, ...options });
  if (answer.status === 401) throw new NeedsToken(sessionStorage.getItem("token") ? "That token is wrong." : "");
  if (answer.status !== 200) throw new Error(answer.text.trim() || `The answer had status ${answer.status}.`);
  return answer;
}

export const get = async (path, signal) => parseExactly((await request(path, { signal })).text);

let clockAhead = 0;

// The collector's time in milliseconds. The browser's own clock may be minutes off.
export const now = () => Math.round(Date.now() + clockAhead);

// Sets the clock, and throws if the collector is gone or hangs.
export async function readClock() {
  const { status, text } = await exchange("clock", { seconds: 4 });
  if (status !== 200 || !Number(text)) throw new Unreachable("The collector does not answer."); // A proxy did.
  clockAhead = Number(text) - Date.now();
}
