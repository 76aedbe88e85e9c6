// Who is sending.

import { ask } from "./answers.js";
import { get } from "./api.js";
import { h } from "./dom.js";
import { ago, exact } from "./format.js";
import { answered, table } from "./parts.js";

const loadSenders = (_, signal) => get("senders", signal);

const COLUMNS = [
  { title: "Address", id: "address", by: (sender) => sender.address, cell: (sender) => sender.address },
  { title: "Last heard", id: "heard", by: (sender) => sender.last_seen, cell: (sender) => ago(sender.last_seen / 1000) },
  { title: "Messages", id: "messages", number: true, by: (sender) => sender.messages, cell: (sender) => exact(sender.messages) },
];

export function sendersView(state) {
  const list = (senders) => table(COLUMNS, senders, { class: "cards", sort: state.sort || "address", attributes: ({ address }) => ({ key: address }) });
  return { title: "Senders", body: h("main", {}, h("section", { class: "card" }, h("h1", {}, "Senders"), answered(ask(loadSenders), list))) };
}
