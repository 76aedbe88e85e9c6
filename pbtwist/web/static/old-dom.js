// Senders' text enters the page only as text nodes and properties, never as markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Leaves alone what has not changed, so that a refresh doesn't take away the focus or a selection.
export function fill(parent, children) {
  const same = children.length === parent.childNodes.length &&
    children.every((child, place) => child.isEqualNode(parent.childNodes[place]));
  if (!same) parent.replaceChildren(...children);
}

// `columns` are {title, number}; `rows` are lists of strings.
export function grid(columns, rows) {
  const cells = (tag, texts) =>
    texts.map((text, place) => element(tag, { className: columns[place].number ? "number" : "" }, text));
  return element("table", {},
    element("thead", {}, element("tr", {}, ...cells("th", columns.map((column) => column.title)))),
    element("tbody", {}, ...rows.map((row) => element("tr", {}, ...cells("td", row)))));
}

// "2026-05-17 14:30:00.000", in the browser's zone.
export function localTime(milliseconds) {
  const shifted = new Date(milliseconds - new Date(milliseconds).getTimezoneOffset() * 60_000);
  return shifted.toISOString().slice(0, -1).replace("T", " ");
}
