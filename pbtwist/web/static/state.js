// All that the page shows follows from its URL's fragment, so a link shares it and Back undoes a step.

// A name whose default is a list may be repeated. A name that is not here is text, or else undefined.
const DEFAULTS = {
  view: "", live: "on", at: "", zone: "", last: "10m", from: "", to: "",
  table: "", column: [], fn: [], formula: [], split: [], where: [], top: "10", points: "120", show: "", sort: "", sql: "",
};

export function readState() {
  const given = new URLSearchParams(location.hash.slice(1));
  const state = { ...DEFAULTS };
  for (const name of given.keys()) state[name] = Array.isArray(DEFAULTS[name]) ? given.getAll(name) : given.get(name);
  return state;
}

// Returns the `href` of the present view with these changes. Undefined takes a name out.
export function link(changes) {
  const pairs = Object.entries({ ...readState(), ...changes })
    .filter(([name, value]) => value !== undefined && value !== DEFAULTS[name])
    .flatMap(([name, value]) => [value].flat().map((item) => [name, item]));
  return `#${new URLSearchParams(pairs)}`;
}

export function change(changes) {
  location.hash = link(changes);
}
