// Calls to the collector.

export class NeedsToken extends Error {}

// A 64-bit counter has more digits than a JavaScript number.
const keepDigits = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source) ? BigInt(context.source) : value;

export function signIn(token) {
  sessionStorage.setItem("token", token.trim());
}

async function call(path, options) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(`analytics/${path}`, { headers, ...options }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The collector does not answer.");
  });
  const text = await response.text();
  if (response.status === 401) throw new NeedsToken(token ? "That token is wrong." : "");
  if (!response.ok) throw new Error(text.trim());
  return { value: JSON.parse(text, keepDigits), headers: response.headers };
}

export const get = async (path, signal) => (await call(path, { signal })).value;

export const query = async (body, signal) =>
  (await call("query", { method: "POST", body: JSON.stringify(body), signal })).value.value;

export async function series(parameters, signal) {
  const { value, headers } = await call(`series?${new URLSearchParams(parameters)}`, { signal });
  const warnings = JSON.parse(headers.get("x-warnings") ?? "[]");
  return { points: value, bucket: Number(headers.get("x-bucket-seconds")), warnings };
}

// The first and last time of a table's rows, in milliseconds, or undefined.
export async function span(table, signal) {
  const { span } = await get(`table/${encodeURIComponent(table)}/schema?with=span`, signal);
  return span && [Math.floor(Number(span[0]) / 1000), Math.ceil(Number(span[1]) / 1000)];
}
