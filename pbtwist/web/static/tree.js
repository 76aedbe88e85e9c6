// The searchable tree of tables and their columns.

import { columnOf, isChartable, isData, levelsOf, shortTableName } from "./catalogue.js";
import { inWords } from "./cells.js";
import { h, redraw } from "./dom.js";
import { narrowed } from "./filters.js";
import { canJoin, choosing, opening } from "./measures.js";
import { breakable, sentence } from "./parts.js";
import { askTagValues, finder } from "./search.js";
import { change } from "./state.js";
import { isCounter } from "./units.js";

const OPEN_UP_TO = 200; // A tree with more lines starts folded.

let search = "";
let isOpenOnPhone = false;
const toggled = new Map();
let grown;

// A table lists the columns of its own level. Tags from the levels above are listed there.
const ownColumns = (table) => table.columns.filter((column) =>
  isData(column) && column.name !== "Source" && (!column.index || column.name.startsWith(`${levelsOf(table).join(".")}.`)));

function grow(tables) {
  if (grown?.tables === tables && grown.search === search) return grown;
  const top = { id: "", children: new Map() }, find = finder(search);
  let lines = 0;
  for (const table of tables) {
    const columns = find(table, ownColumns(table));
    if (!columns) continue;
    let node = top;
    for (const name of levelsOf(table)) {
      if (!node.children.has(name)) node.children.set(name, { name, id: `${node.id}/${name}`, children: new Map(), holds: new Set() });
      node = node.children.get(name);
      node.holds.add(table.name);
    }
    Object.assign(node, { table, columns: columns.toSorted((a, b) => isChartable(b) - isChartable(a)) });
    lines += columns.length + 1;
  }
  return (grown = { tables, search, top, lines });
}

function go(changes) {
  isOpenOnPhone = false;
  change(changes);
  redraw();
}

// A link may open on a column far down the tree.
const reveal = (node) => queueMicrotask(() => node.scrollIntoView({ block: "nearest" }));

function branches(state, tables, { top, lines }) {
  const main = tables.find(({ name }) => name === state.table);
  const showLatest = (table) => () => go({ ...(table === main ? {} : opening(state, table)), show: "latest" });

  const leaf = (table, column) => {
    const name = column.name.split(".").at(-1);
    if (!isChartable(column)) {
      return h("li", { key: column.name },
        h("button", { class: "soft", title: column.name, onclick: showLatest(table) }, h("span", {}, breakable(name))));
    }
    const choose = (joins) => () => go(choosing(state, tables, table, column, joins));
    const isDrawn = state.column.includes(column.name);
    return h("li", { key: column.name, onmount: isDrawn ? reveal : undefined },
      h("button", { title: column.name, "aria-pressed": String(isDrawn), onclick: choose(false) },
        h("span", {}, breakable(name)), isCounter(column) && h("small", { "aria-hidden": "true" }, "counter")),
      canJoin(state, main, table) && h("button", { class: "add", "aria-label": `Add ${name} to the chart`, title: "Add to the chart", onclick: choose(true) }, "+"));
  };

  const branch = (node) => {
    let title = node.name;
    // Levels that are no tables, and only lead to the next, share its line.
    while (!node.table && node.children.size === 1) {
      [node] = node.children.values();
      title += ` › ${node.name}`;
    }
    const { id, table, columns = [], children } = node;
    const isOpen = toggled.get(search + id) ?? (lines <= OPEN_UP_TO || node.holds.has(state.table));
    const toggle = () => { toggled.set(search + id, !isOpen); redraw(); };
    const open = () => { toggled.set(search + id, true); showLatest(table)(); };
    return h("li", { key: id, class: "branch" },
      h("div", { onmount: table && table === main ? reveal : undefined },
        h("button", { class: "fold", "aria-label": `Fold or unfold ${title}`, "aria-expanded": String(isOpen), onclick: toggle }),
        h("button", { title: table?.name, "aria-current": String(Boolean(table) && table === main), onclick: table ? open : toggle }, h("span", {}, breakable(title)))),
      isOpen && h("ul", {}, columns.map((column) => leaf(table, column)), [...children.values()].map(branch)));
  };
  return h("ul", {}, [...top.children.values()].map(branch));
}

function tagValues(state, tables, hasColumns) {
  const { value: answer, error } = askTagValues(search.trim(), tables);
  if (!answer) return h("p", { class: "soft" }, error ? sentence(error.message) : "Looking among the tags' values…");
  const item = ({ table: name, name: tag, short_name, value }) => {
    const own = tables.find((table) => table.name === name), main = tables.find((table) => table.name === state.table);
    const onclick = () => {
      const table = main?.stat_name === own.stat_name && columnOf(main, tag) ? main : own;
      const changes = table === main ? { where: state.where } : { ...opening(state, own), show: "latest" };
      search = "";
      go({ ...changes, where: narrowed(changes.where, [[columnOf(table, tag).short_name, value]]) });
    };
    return own && h("li", {}, h("button", { class: "value", onclick },
      h("span", {}, inWords(value)), h("small", {}, `${short_name} in ${shortTableName(tables, own)}`)));
  };
  return [
    answer.found.length > 0 && [h("h2", {}, "Values"), h("ul", {}, answer.found.map(item))],
    answer.isCut ? h("p", { class: "soft" }, "The search for values stopped here; there may be more.")
      : !answer.found.length && !hasColumns && h("p", { class: "soft" }, "Nothing matches."),
  ];
}

export function tree(state, tables) {
  const found = grow(tables), label = "Search tables, columns and values";
  const isShown = isOpenOnPhone || !state.table;
  return h("aside", { class: isShown ? "shown" : undefined },
    state.table && h("button", { id: "unfold", "aria-expanded": String(isShown), onclick: () => { isOpenOnPhone = !isShown; redraw(); } }, "Tables and columns"),
    h("input", { type: "search", placeholder: "Search columns or routers", "aria-label": label, value: search, oninput: (event) => { search = event.target.value; redraw(); } }),
    h("div", { id: "tree" }, branches(state, tables, found), search.trim().length > 1 && tagValues(state, tables, found.lines > 0)));
}
