// Chooses the view, and keeps it fresh.

import { get, NeedsToken, signIn } from "./old-api.js";
import { $ } from "./old-dom.js";
import { choose, Explorer } from "./old-explore.js";
import { change, readState } from "./old-state.js";
import { showRejects, showSenders } from "./old-status.js";
import { Tree } from "./old-tree.js";

const REFRESH_MS = 2000;
const STATUS_VIEWS = new Map([["senders", showSenders], ["rejects", showRejects]]);

const tree = new Tree($("tree"), choose);
const explorer = new Explorer(report);
let tables = [];
let loading = new AbortController();
let timer;

function showOnly(id) {
  for (const view of ["sign-in", "empty", "explore", "status"]) $(view).hidden = view !== id;
}

function report(error) {
  if (error instanceof NeedsToken) showOnly("sign-in");
  $("error").textContent = error?.message ?? "";
  $("error").hidden = !error?.message;
}

async function draw(state, signal, isRefresh) {
  if (STATUS_VIEWS.has(state.view)) {
    await STATUS_VIEWS.get(state.view)(signal);
    showOnly("status");
    return;
  }
  tables = await get("tables?with=columns", signal);
  showOnly(tables.length ? "explore" : "empty");
  tree.draw(tables, $("search").value, state);
  const table = tables.find(({ name }) => name === state.table);
  $("welcome").hidden = Boolean(table);
  const appears = $("chosen").hidden;
  $("chosen").hidden = !table;
  document.title = table && state.column ? `${state.column.split(".").at(-1)} · pbtwist` : "pbtwist";
  if (table) await explorer.show(table, state, signal, isRefresh && !appears);
  else if (state.table) throw new Error(`There is no table ${state.table}.`);
}

async function update(isRefresh = false) {
  clearTimeout(timer);
  loading.abort(); // the collector stops a query whose client has gone
  const { signal } = (loading = new AbortController());
  const state = readState();
  $("live").checked = state.live === "on";
  for (const tab of document.querySelectorAll("nav button")) tab.ariaCurrent = String(tab.dataset.view === state.view);
  const began = performance.now();
  try {
    await draw(state, signal, isRefresh);
    report(undefined);
  } catch (error) {
    if (signal.aborted) return;
    report(error);
    if (error instanceof NeedsToken) return;
  }
  // A slow chart is refreshed seldom, so that an open tab takes little from the collector.
  const pause = Math.max(REFRESH_MS, 5 * (performance.now() - began));
  if (state.live === "on" && !document.hidden && !signal.aborted) timer = setTimeout(update, pause, true);
}

for (const tab of document.querySelectorAll("nav button")) tab.onclick = () => change({ view: tab.dataset.view });
$("live").onchange = () => change({ live: $("live").checked ? "on" : "off" });
$("search").oninput = () => tree.draw(tables, $("search").value, readState());
$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  signIn($("token").value);
  $("token").value = "";
  update();
};
addEventListener("hashchange", () => update());
document.addEventListener("visibilitychange", () => document.hidden || !$("live").checked || update(true));
matchMedia("(prefers-color-scheme: dark)").onchange = () => update(true);
update();
