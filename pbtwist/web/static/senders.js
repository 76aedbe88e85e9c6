// The list of senders, and all that is known of one of them.

import { ask } from "./answers.js";
import { get } from "./api.js";
import { h } from "./dom.js";
import { counted, exact, roughly, short } from "./format.js";
import { age, asOf, lossTable, milliseconds, moment, rejectTable, senderLink } from "./losses.js";
import { answered, breakable, message, table } from "./parts.js";
import { change, link } from "./state.js";

const loadSenders = (search, signal) => get(`status/senders?${new URLSearchParams({ search })}`, signal);
const loadSender = (address, signal) => get(`status/senders/${encodeURIComponent(address)}`, signal);

// The worst comes first.
const STATES = { losing: "Losing data", silent: "Silent", warning: "Warning", ok: "OK" };
const TARGET_STATES = { failed: "losing", streaming: "ok" };
const MARGIN_MS = 5 * 60_000;

const badge = (kind, text = STATES[kind]) => h("span", { class: "badge", "data-state": kind }, text);
const heard = (sender, now) => sender.last_seen ? age(sender.last_seen, now) : "none taken in";
const rate = (sender) => short(sender.messages_per_second, "", 3);

const misdated = ({ clock_offset: offset }) =>
  `rows are dated ${roughly(Math.abs(milliseconds(offset)))} ${offset < 0 ? "before" : "after"} their arrival`;

function findings(sender) {
  const others = sender.loss_count - sender.losses.length;
  const isTold = sender.losses.some((loss) => loss.kind === "rejected");
  return [
    ...sender.targets.filter((target) => target.state !== "streaming").map((target) => `gNMI ${target.target}: ${target.state}`),
    ...sender.losses.map((loss) => loss.text),
    others > 0 && `and ${others} more`,
    sender.rejects > 0 && !isTold && `${counted(sender.rejects, "reject")} kept`,
    sender.clock_offset && misdated(sender),
  ].filter(Boolean).map((text) => h("p", {}, text));
}

function senderTable(state, { senders, now }) {
  const columns = [
    { title: "Sender", id: "address", by: (each) => each.address, cell: (each) => senderLink(each.address) },
    { title: "State", id: "state", by: (each) => Object.keys(STATES).indexOf(each.state), cell: (each) => badge(each.state) },
    { title: "Last message", id: "heard", by: (each) => each.last_seen, cell: (each) => heard(each, now) },
    { title: "Messages/s", hint: "The mean over up to a minute", id: "rate", number: true, by: (each) => each.messages_per_second, cell: rate },
    { title: "Messages", id: "messages", number: true, by: (each) => each.messages, cell: (each) => exact(each.messages) },
    { title: "Trouble", class: "prose findings", cell: findings },
  ];
  return table(columns, senders, { class: "cards", sort: state.sort || "state", attributes: ({ address }) => ({ key: address }) });
}

function list(state) {
  const search = state.find ?? "";
  const draw = (found) => {
    const total = Object.values(found.states).reduce((sum, count) => sum + count);
    if (!total) return h("p", { class: "soft" }, search ? `No sender's address has “${search.trim()}” in it.` : "No sender has been heard or refused yet.");
    return [
      asOf(state, found.now),
      h("p", { class: "controls" },
        Object.entries(found.states).map(([kind, count]) => count > 0 && badge(kind, `${STATES[kind]}: ${exact(count)}`)),
        total > found.senders.length && h("span", { class: "soft" }, `These are the worst ${found.senders.length}. A search finds the others.`)),
      senderTable(state, found),
    ];
  };
  const onchange = ({ target }) => change({ find: target.value.trim() || undefined });
  return h("section", { class: "card" },
    h("div", { class: "heading" },
      h("h1", {}, "Senders"),
      h("input", { type: "search", placeholder: "Find an address", "aria-label": "Find an address", value: search, onchange, onsearch: onchange })),
    answered(ask(loadSenders, search), draw));
}

function targetTable(targets) {
  const columns = [
    { title: "Target", cell: (each) => each.target },
    { title: "Subscription", cell: (each) => each.subscription },
    { title: "State", cell: (each) => badge(TARGET_STATES[each.state] ?? "warning", each.state) },
    { title: "Failures", number: true, cell: (each) => exact(each.failures) },
    { title: "Last error", class: "prose findings", cell: (each) => each.last_error && `${roughly(each.error_seconds_ago * 1000)} ago: ${each.last_error}` },
  ];
  return table(columns, targets, { class: "cards", attributes: (each) => ({ key: `${each.target} ${each.subscription}` }) });
}

// A link leads to the time of the table's last row, wherever the sender's clock or its silence has left that.
function rowsLink(state, { address, now }, { table, time }) {
  const at = milliseconds(time), behind = milliseconds(now) - at;
  const iso = (time) => new Date(Math.max(0, time)).toISOString();
  const isFresh = state.live === "on" && behind >= 0 && behind < MARGIN_MS;
  const range = isFresh ? { last: undefined, from: "", to: "" } : { from: iso(at - MARGIN_MS), to: iso(at + MARGIN_MS) };
  const fresh = { column: [], fn: [], formula: [], split: [], show: "rows", sort: "", sender: undefined };
  return link({ ...fresh, ...range, view: "", table, where: [`Source==${address}`] });
}

function tableTable(state, sender) {
  const name = (each) => each.table.replace(/^StatTable\.(?:(.+)\.(?=\1(?:\.|$)))?/, "");
  const columns = [
    { title: "Table", id: "table", class: "prose", by: name, cell: (each) => h("a", { href: rowsLink(state, sender, each) }, breakable(name(each))) },
    { title: "Rows", id: "rows", number: true, by: (each) => each.rows, cell: (each) => exact(each.rows) },
    { title: "Last arrived", id: "arrived", by: (each) => each.arrived, cell: (each) => age(each.arrived, sender.now) },
    { title: "Dated", id: "time", by: (each) => each.time, cell: (each) => moment(each.time) },
  ];
  return table(columns, sender.tables, { class: "cards", sort: state.sort || "table", attributes: (each) => ({ key: each.table }) });
}

function clockWarning(sender) {
  return sender.clock_offset && message("warning", `Its ${misdated(sender)}, so a chart of the last minutes may not show them. `,
    "Unless it is sending old data, check its clock and the unit of its times.");
}

function noRows({ messages, last_seen: lastSeen }) {
  if (messages) return "None of its messages has become rows yet. They are rejects, wait in a backlog, or go only to Kafka.";
  return `Nothing has been taken in from this sender${lastSeen ? " since the collector started" : ""}.`;
}

function one(state) {
  const fact = (title, ...value) => h("div", {}, h("dt", {}, title), h("dd", {}, ...value));
  const part = (title, ...content) => h("section", { class: "card", key: title }, h("h2", {}, title), ...content);
  const draw = (sender) => {
    const { now, reject_groups: groups } = sender;
    const losses = sender.losses.filter((loss) => loss.kind !== "rejected" || !groups.some((group) => group.reason === loss.reason));
    return [
      h("section", { class: "card" },
        asOf(state, now),
        h("dl", { class: "facts" },
          fact("State", badge(sender.state)),
          fact("Last message", heard(sender, now), sender.last_seen && h("small", {}, moment(sender.last_seen)),
            sender.silent_after && h("small", {}, `It counts as silent after ${roughly(milliseconds(sender.silent_after))}.`)),
          fact("Messages/s", rate(sender), h("small", {}, "the mean over up to a minute")),
          fact("Messages", exact(sender.messages), h("small", {}, `since ${moment(sender.started)}`))),
        sender.state === "silent" && !sender.targets.length
          && message("warning", "Nothing arrives from it. Unless the top of this page reports a full journal or a backlog, check the device, its destination, and the path from there."),
        clockWarning(sender)),
      sender.targets.length > 0 && part("gNMI subscriptions", targetTable(sender.targets)),
      losses.length > 0 && part("Losses", lossTable(losses, now)),
      groups.length > 0 && part("Rejects", rejectTable(groups, now, { sort: state.sort })),
      part("Stored since the start", sender.tables.length ? tableTable(state, sender) : h("p", { class: "soft" }, noRows(sender))),
    ];
  };
  return [
    h("div", { class: "heading" }, h("h1", {}, `Sender ${state.sender}`), h("a", { href: link({ sender: undefined, sort: "" }) }, "All senders")),
    answered(ask(loadSender, state.sender), draw),
  ];
}

export function sendersView(state) {
  return { title: state.sender || "Senders", body: h("main", {}, state.sender ? one(state) : list(state)) };
}
