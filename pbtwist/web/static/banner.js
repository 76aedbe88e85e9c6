// What every view shows at its top while the collector has trouble or a backlog, or has lost something.

import { ask } from "./answers.js";
import { get, Unreachable } from "./api.js";
import { h } from "./dom.js";
import { counted } from "./format.js";
import { isUrgent, lossTable, moment } from "./losses.js";
import { sentence } from "./parts.js";

const MOST_NAMED = 2;

const loadStatus = (_, signal) => get("status", signal);

function waiting({ sink, topic, messages }) {
  if (topic) return `The reading of ${topic} is ${counted(messages, "record")} behind, so its newest data doesn't show yet.`;
  const count = counted(messages, "message");
  return sink === "store" ? `The store is ${count} behind. That data is safe in the journal, and doesn't show yet.`
    : `Delivery to ${sink} is ${count} behind. That data is safe in the journal.`;
}

function lost({ losses, now, started }) {
  const isGoingOn = losses.some(isUrgent), others = losses.length - MOST_NAMED;
  return h("details", { class: isGoingOn ? "bad" : "past" },
    h("summary", {},
      h("b", {}, isGoingOn ? "Data is missing: " : "Since the start: "),
      losses.slice(0, MOST_NAMED).map((loss) => loss.text).join("; "), others > 0 && `; and ${others} more`, ". ",
      h("u", {}, "What to do")),
    h("div", { class: "unfolded" },
      lossTable(losses, now, { withSenders: true }),
      h("p", { class: "soft" }, `The counts are of all senders, since the collector started at ${moment(started)}.`)));
}

export function banner() {
  const { value, error } = ask(loadStatus, null, { ignoresPause: true });
  // The frame says so itself if the collector is away, or wants a token.
  const failure = error?.constructor === Error || (error instanceof Unreachable && !value);
  const lines = [
    failure && h("p", { class: "warn" }, `Whether data is being lost is not known. ${sentence(error.message)}`),
    value?.trouble.map((text) => h("p", { class: "bad" }, sentence(text).replace(/(?<=\w)$/, "."))),
    value?.backlog.map((each) => h("p", { class: "warn" }, waiting(each))),
    value?.losses.length > 0 && lost(value),
  ];
  return lines.flat().some(Boolean) && h("section", { id: "banner", "aria-label": "Backlogs and losses", class: error && "stale" }, ...lines);
}
