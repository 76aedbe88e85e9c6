// The view of one table, as a chart, as its latest values or as rows.

import { askTables } from "./catalogue.js";
import { h, redraw } from "./dom.js";
import { conditions, filterBar } from "./filters.js";
import { dateTime, zoneAt } from "./format.js";
import { graph, splitControls } from "./graph.js";
import { measureControls, measuresOf } from "./measures.js";
import { answered, breakable, message, Mistake, tabs } from "./parts.js";
import { asState, periodOf, rangeChoice, rangeForm } from "./range.js";
import { latestValues, newestRows } from "./rows.js";
import { copiedText, shareButtons } from "./share.js";
import { link } from "./state.js";
import { tree } from "./tree.js";

// Each returns {range, subtitle, command, body}.
const TABS = [
  { name: "", label: "Chart", draw: graph },
  { name: "latest", label: "Latest values", draw: latestValues },
  { name: "rows", label: "Rows", draw: newestRows },
];

const EMPTY = h("section", { id: "empty", class: "card notice" },
  h("h1", {}, "No rows yet"),
  h("p", {}, "Send some made-up router statistics:"),
  h("pre", {}, "pbtwist demo"),
  h("p", {}, "Or a first message of your own:"),
  h("pre", {}, `echo 'syntax = "proto3"; message Stats { string name = 1; int32 qps = 2; }' > stats.proto\n`,
    `pbtwist send --proto stats.proto --type Stats '{"name": "web1", "qps": 3}'`),
  h("p", {}, "Add ", h("code", {}, "--to HOST:PORT"), " unless the collector is on localhost:3333. If you have sent something already, ",
    h("a", { href: "#view=senders" }, "Senders"), " says what became of it."));

const WELCOME = h("section", { class: "card notice" },
  h("h1", {}, "Click a number to chart it"),
  h("p", {}, "Each type of message is a tree of tables. A counter is drawn as a rate, and a second number of the same unit joins the first."),
  h("p", {}, "Click a table's name to see the latest values of all its series, or search for a router by its name."));

let isEditing = false; // A phone has room for the controls only when they are wanted.

// What is wrong in the URL is said in place of the answer, so that the controls stay there to mend it.
function attempt(state, tables, table, tab) {
  let period, measures = [];
  try {
    period = periodOf(state);
    if (!tab.name) measures = measuresOf(state, tables, table);
    return { period, measures, ...tab.draw(state, tables, table, { period, measures, where: conditions(state.where) }) };
  } catch (error) {
    if (!(error instanceof Mistake)) throw error;
    return { period, measures, body: message("error", error.message) };
  }
}

function rangeInWords([from, to]) {
  const [start, end] = [from, to].map(dateTime), isOneZone = zoneAt(from) === zoneAt(to);
  return `${start}${isOneZone ? "" : ` ${zoneAt(from)}`} to ${start.slice(0, 10) === end.slice(0, 10) ? end.slice(11) : end} ${zoneAt(to)}`;
}

function tableView(state, tables, table) {
  const tab = TABS.find(({ name }) => name === state.show) ?? TABS[0];
  const { period, measures, range, subtitle, command, body } = attempt(state, tables, table, tab);
  const names = [...new Set(measures.map(({ title }) => title))].join(", ");
  const own = table.name.split(".").at(-1);
  const title = !names ? own : measures.every((measure) => measure.table === table.name) ? `${own} › ${names}` : names;
  const paths = measures.length ? [...new Set(measures.map((measure) => measure.table))] : [table.name];
  const pinned = state.live !== "on" && period?.last && range ? asState(...range) : {}; // A paused view's range must not move.
  return {
    title,
    content: [
      h("div", { class: "heading" },
        h("div", {}, h("h1", {}, title), paths.map((path) => h("p", { class: "soft path" }, breakable(path)))),
        h("div", { class: "controls" }, rangeChoice(state, range), shareButtons(command, pinned))),
      rangeForm(state),
      copiedText(),
      h("section", { class: "card" },
        h("div", { class: "heading tabbed" },
          tabs(TABS, tab.name, (show) => link({ show, sort: "", rows: undefined })),
          h("p", { id: "subtitle", class: "soft" }, [range && rangeInWords(range), subtitle].filter(Boolean).join(" · "))),
        h("div", { class: isEditing ? "question editing" : "question" },
          !tab.name && [measureControls(state, tables, table), splitControls(state, table)], filterBar(state, table, period),
          h("button", { id: "edit", "aria-expanded": String(isEditing), onclick: () => { isEditing = !isEditing; redraw(); } },
            isEditing ? "Fewer controls" : "More controls")),
        h("div", { id: "result", key: tab.name, class: "answer" }, body)),
    ],
  };
}

export function exploreView(state) {
  const catalogue = askTables(), tables = catalogue.value;
  if (!tables?.length) return { body: h("main", {}, answered(catalogue, () => EMPTY)) };
  const table = tables.find(({ name }) => name === state.table);
  const { title, content } = table ? tableView(state, tables, table)
    : { content: state.table ? message("error", `There is no table ${state.table}.`) : WELCOME };
  return { title, body: [tree(state, tables), h("main", {}, content)] };
}
