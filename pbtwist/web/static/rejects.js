// The messages that were set aside: grouped by sender and reason, or those of one group.

import { ask } from "./answers.js";
import { get } from "./api.js";
import { h } from "./dom.js";
import { counted, exact } from "./format.js";
import { asOf, moment, rejectTable, senderLink } from "./losses.js";
import { answered, table } from "./parts.js";
import { link } from "./state.js";

const loadGroups = (_, signal) => get("status/rejects", signal);

async function loadGroup(match, signal) {
  const query = new URLSearchParams(match);
  const [found, rejects] = await Promise.all([get(`status/rejects?${query}`, signal), get(`rejects?${query}`, signal)]);
  return { ...found, rejects };
}

const REJECT_COLUMNS = [
  { title: "Id", number: true, cell: (reject) => reject.id },
  { title: "Arrived", cell: (reject) => moment(reject.arrived) },
  { title: "Bytes", number: true, cell: (reject) => exact(reject.size) },
  { title: "Cause", class: "prose wide", cell: (reject) => h("p", { class: "detail" }, reject.detail) },
];

function allGroups(state) {
  const draw = ({ groups, group_count: total, messages, now }) => [
    asOf(state, now),
    h("p", { class: "soft" }, !total ? "No rejects are kept." : [
      `The collector keeps ${counted(messages, "message")} that it could not use, in ${counted(total, "group")} by sender and reason. `,
      total > groups.length && `These are the ${groups.length} with the newest. Each sender's view has all of its own. `,
      "Run the commands on its machine, with the ", h("code", {}, "--data-dir"), " that it uses.",
    ]),
    total > 0 && rejectTable(groups, now, { withSenders: true, sort: state.sort }),
  ];
  return h("section", { class: "card" }, h("h1", {}, "Rejects"), answered(ask(loadGroups), draw));
}

function oneGroup({ sender, reason, ...state }) {
  const draw = ({ groups, messages, rejects, now }) => !messages ? h("p", { class: "soft" }, "No such rejects are kept.") : [
    asOf(state, now),
    rejectTable(groups, now),
    h("h2", {}, messages > rejects.length ? `The newest ${rejects.length}` : "One by one"),
    table(REJECT_COLUMNS, rejects, { class: "cards", attributes: ({ id }) => ({ key: id }) }),
  ];
  return h("section", { class: "card" },
    h("div", { class: "heading" },
      h("h1", {}, "Rejects of ", senderLink(sender), ` as ${reason}`),
      h("a", { href: link({ sender: undefined, reason: undefined, sort: "" }) }, "All rejects")),
    answered(ask(loadGroup, { sender, reason }), draw));
}

export function rejectsView(state) {
  return { title: "Rejects", body: h("main", {}, state.sender && state.reason ? oneGroup(state) : allGroups(state)) };
}
