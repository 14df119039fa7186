"use strict";
// Records, file names and topics are the users' text, so everything is set through textContent.

const find = (selector) => document.querySelector(selector);
const count = (value) => value.toLocaleString("en-US");
const brief = (value) => value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 });
const clock = (time) => new Date(time * 1000).toLocaleTimeString("en-GB");

function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([each]) => seconds >= 2 * each) ?? [1, "s"];
  return `${Number((seconds / size).toPrecision(2))} ${unit}`;
}

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
  made.textContent = text;
  return made;
}

function chart(id, samples, valueOf, spell, fromZero) {
  const values = samples.map(valueOf);
  const known = values.filter((value) => value != null);
  find(`#${id} b`).textContent = values.at(-1) == null ? "unknown" : spell(values.at(-1));
  if (!known.length) return find(`#${id} svg`).replaceChildren();
  const low = fromZero ? 0 : Math.min(...known);
  const high = Math.max(...known) > low ? Math.max(...known) : low + 1;
  const [start, end] = [samples[0].time, samples.at(-1).time];
  const x = (time) => 46 + (310 * (time - start)) / (end - start || 1);
  const y = (value) => 110 - (102 * (value - low)) / (high - low);
  const step = (value, index) => {
    const point = `${x(samples[index].time)},${y(value)}`;
    return value == null ? "" : values[index - 1] == null ? `M${point}h0` : `L${point}`;
  };
  find(`#${id} svg`).replaceChildren(
    ...[low, (low + high) / 2, high].flatMap((value) => [
      shape("line", { x1: 46, x2: 356, y1: y(value), y2: y(value) }),
      shape("text", { x: 41, y: y(value) + 3, "text-anchor": "end" }, spell(value)),
    ]),
    shape("text", { x: 46, y: 126 }, clock(start)),
    shape("text", { x: 356, y: 126, "text-anchor": "end" }, clock(end)),
    shape("path", { d: values.map(step).join("") }),
  );
}

function fill(id, rows) {
  const cells = (row) => row.map((cell) => element("td", cell));
  find(`#${id} tbody`).replaceChildren(...(rows.length ? rows : [["None"]]).map((row) => element("tr", ...cells(row))));
}

function showState(state) {
  find("#state").textContent = find("#state").className = state;
}

function show(status) {
  showState(status.state);
  find("#checkpoint").textContent = status.checkpoint;
  const facts = {
    Workers: `${status.live_workers} of ${status.workers}`,
    "Last commit": status.time ? `${duration(Math.max(status.now - status.time, 0))} ago` : "none",
    "Rows trained": count(status.rows.trained),
    Rejected: count(status.rows.rejected),
    Skipped: count(status.rows.skipped),
    "Drift alarms": count(status.drift_alarms),
    Published: status.version ? `version ${status.version}` : "none",
  };
  const card = ([name, value]) => element("div", element("dt", name), element("dd", value));
  find("#facts").replaceChildren(...Object.entries(facts).map(card));

  const choice = find("#score select");
  const names = Object.keys(status.recent_scores).sort((a, b) => (a === "loss") - (b === "loss"));
  if (choice.length !== names.length) choice.replaceChildren(...names.map((name) => new Option(name, name)));
  chart("lag", status.samples, (sample) => sample.lag, duration, true);
  chart("rate", status.samples, (sample) => sample.rate, brief, true);
  chart("score", status.samples, (sample) => sample.scores[choice.value], brief, false);

  const scores = (commit) => Object.entries(commit.scores).map(([name, value]) => `${name} ${brief(value)}`).join(", ");
  fill("commits", status.commits.map((each) => [
    each.commit, clock(each.time), ...[each.trained, each.rejected, each.skipped].map(count), duration(each.seconds), scores(each),
  ]));
  fill("rejects", status.rejects.map((each) => [each.commit, each.cause, count(each.count), each.origin, each.reason, each.record]));
}

async function refresh() {
  try {
    show(await (await fetch("status.json", { signal: AbortSignal.timeout(10000) })).json());
  } catch {
    showState("unreachable");
  }
  setTimeout(refresh, 2000);
}

refresh();
