// The searchable tree of tables and their numbers.

import { element } from "./old-dom.js";

const OPEN_UP_TO = 200; // numbers; a larger tree starts folded, and is built as it is unfolded
const NUMBERS = ["int", "uint", "double", "decimal"];

export const isNumber = (column) => column.kinds.some((kind) => NUMBERS.includes(kind));
const chartable = (table) => table.columns.filter((column) => isNumber(column) && !column.index && column.name !== "T");

export class Tree {
  #toggled = new Map();
  #drawn;

  constructor(root, choose) {
    this.root = root;
    this.choose = choose;
  }

  draw(tables, search, state) {
    const key = JSON.stringify([tables, search, state.table, state.column]);
    if (key === this.#drawn) return;
    this.#drawn = key;
    const hadFocus = this.root.contains(document.activeElement);

    const words = search.toLowerCase().split(/\s+/).filter(Boolean);
    const matches = (name) => words.every((word) => name.toLowerCase().includes(word));
    const top = { children: new Map() };
    let count = 0;
    for (const table of tables.filter((table) => table.columns.some((column) => matches(column.name)) || matches(table.display_name))) {
      const path = [table.stat_name, ...table.display_name.slice(table.stat_name.length).split(".").slice(1)];
      let node = top;
      for (const name of path) {
        if (!node.children.has(name)) node.children.set(name, { name, id: `${node.id}/${name}`, children: new Map() });
        node = node.children.get(name);
        node.holdsChoice ||= table.name === state.table;
      }
      node.table = table;
      node.numbers = chartable(table).filter((column) => matches(column.name));
      count += node.numbers.length + 1;
    }
    const open = (node) => (words.length ? undefined : this.#toggled.get(node.id)) ?? (count <= OPEN_UP_TO || node.holdsChoice);
    const branches = [...top.children.values()].map((node) => this.#branch(node, state, open));
    this.root.replaceChildren(...(branches.length ? branches : [element("p", {}, "Nothing matches.")]));
    if (hadFocus) this.root.querySelector("[aria-current=true]")?.focus();
  }

  #branch(node, state, open) {
    let title = node.name;
    // Levels that only lead to the next one share its line.
    while (!node.numbers?.length && node.children.size === 1) {
      [node] = node.children.values();
      title += ` › ${node.name}`;
    }
    const body = element("div", {});
    const summary = element("summary", { onclick: () => this.#toggled.set(node.id, !details.open) }, title);
    const details = element("details", { open: Boolean(open(node)) }, summary, body);
    const build = () => {
      if (!details.open || body.firstChild) return;
      body.append(...this.#leaves(node, state), ...[...node.children.values()].map((child) => this.#branch(child, state, open)));
    };
    details.ontoggle = build;
    build();
    return details;
  }

  #leaves({ table, numbers }, state) {
    if (!table) return [];
    const leaf = (column, properties, ...label) => element("button", {
      ariaCurrent: String(table.name === state.table && (column?.name ?? "") === state.column),
      onclick: () => this.choose(table, column),
      ...properties,
    }, ...label);
    if (!numbers.length) return [leaf(undefined, { className: "rows" }, "Show rows")];
    return numbers.map((column) => leaf(column, { title: column.name },
      column.name.split(".").at(-1), ...(column.counter ? [element("small", {}, "counter")] : [])));
  }
}
