// How losses and rejects are shown, in the banner and in the views of senders and of rejects.

import { h } from "./dom.js";
import { dateTime, exact, roughly, zoneAt } from "./format.js";
import { sentence, table } from "./parts.js";
import { link } from "./state.js";

// The status API gives times in microseconds.
export const milliseconds = (time) => Number(time) / 1000;

export const moment = (time) => `${dateTime(milliseconds(time))} ${zoneAt(milliseconds(time))}`;

// An age counts from the `now` of its answer. By the present time, every sender on a paused page would fall silent.
export const age = (time, now) => h("time", { title: moment(time) }, `${roughly(milliseconds(now - time))} ago`);

export const asOf = (state, now) => state.live !== "on" && h("p", { class: "soft" }, `Paused. This is how things stood at ${moment(now)}.`);

export const senderLink = (address) => h("a", { href: link({ view: "senders", sender: address, reason: undefined, sort: "" }) }, address);

// The collector's own advice has code in backquotes. Senders' text never goes through this.
const advice = (text) => text && h("p", { class: "advice" }, text.split("`").map((part, place) => place % 2 ? h("code", {}, part) : part));

const detail = (text) => text && h("p", { class: "detail" }, text);

// Unknown fields lose no message.
export const isUrgent = (loss) => loss.recent && loss.kind !== "unknown_fields";

export function lossTable(losses, now, { withSenders = false } = {}) {
  const columns = [
    { title: "What", class: "prose what", cell: (loss) => h("b", { class: isUrgent(loss) && "urgent" }, sentence(loss.text)) },
    { title: "Last time", cell: (loss) => age(loss.last, now) },
    withSenders && { title: "Last from", cell: (loss) => loss.sender && senderLink(loss.sender) },
    { title: "What to do", class: "prose wide", cell: (loss) => [detail(loss.detail), advice(loss.advice)] },
  ];
  return table(columns.filter(Boolean), losses, { class: "cards", attributes: (loss) => ({ key: `${loss.kind} ${loss.reason}` }) });
}

function nextSteps(group) {
  const command = (purpose, text) => h("p", { class: "command" }, h("span", {}, purpose), h("code", {}, text));
  return [
    detail(group.detail),
    advice(group.advice),
    group.retry && command("To retry them:", group.retry),
    command("To see its bytes:", `pbtwist rejects --dump ${group.id}`),
  ];
}

export function rejectTable(groups, now, { withSenders = false, sort = "" } = {}) {
  const each = ({ sender, reason }) => link({ view: "rejects", sender, reason, sort: "" });
  const columns = [
    withSenders && { title: "Sender", id: "sender", by: (group) => group.sender, cell: (group) => senderLink(group.sender) },
    { title: "Reason", id: "reason", by: (group) => group.reason, cell: (group) => h("a", { href: each(group) }, group.reason) },
    { title: "Rejects", id: "rejects", number: true, by: (group) => group.messages, cell: (group) => exact(group.messages) },
    { title: "Newest", id: "newest", by: (group) => -group.arrived, cell: (group) => age(group.arrived, now) },
    { title: "The newest one's cause, and what to do", class: "prose wide", cell: nextSteps },
  ];
  const attributes = (group) => ({ key: `${group.sender} ${group.reason}` });
  return table(columns.filter(Boolean), groups, { class: "cards", sort: sort || "-rejects", attributes });
}
