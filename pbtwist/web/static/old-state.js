// All that the page shows follows from its URL's fragment, so a link shares it and Back undoes a step.

const DEFAULTS = {
  view: "", table: "", column: "", fn: "AVG", split: [], where: [],
  last: "10m", from: "", to: "", top: "10", points: "120", live: "on",
};

export function readState() {
  const given = new URLSearchParams(location.hash.slice(1));
  const value = (name, fallback) => Array.isArray(fallback) ? given.getAll(name) : given.get(name) ?? fallback;
  return Object.fromEntries(Object.entries(DEFAULTS).map(([name, fallback]) => [name, value(name, fallback)]));
}

export function change(changes) {
  const pairs = Object.entries({ ...readState(), ...changes })
    .filter(([name, value]) => value !== DEFAULTS[name])
    .flatMap(([name, value]) => [value].flat().map((item) => [name, item]));
  location.hash = new URLSearchParams(pairs);
}

export const isFixed = (state) => Boolean(state.from && state.to);

export function showRange(from, to) {
  change({ from: new Date(Math.max(0, from)).toISOString(), to: new Date(to).toISOString() });
}
