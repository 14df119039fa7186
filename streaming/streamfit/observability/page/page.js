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

function chart(id, samples, valueOf, spell, fromZero, changes, othersOf = []) {
  const values = samples.map(valueOf);
  const others = othersOf.map(([name, each]) => [name, samples.map(each)]);
  const known = [values, ...others.map(([, each]) => each)].flat().filter((value) => value != null);
  find(`#${id} b`).textContent = values.at(-1) == null ? "unknown" : spell(values.at(-1));
  if (!known.length) return find(`#${id} svg`).replaceChildren();
  const low = fromZero ? 0 : Math.min(...known);
  const high = Math.max(...known) > low ? Math.max(...known) : low + 1;
  const [start, end] = [samples[0].time, samples.at(-1).time];
  const x = (time) => 46 + (310 * (time - start)) / (end - start || 1);
  const y = (value) => 110 - (102 * (value - low)) / (high - low);
  const step = (value, index, line) => {
    const point = `${x(samples[index].time)},${y(value)}`;
    return value == null ? "" : line[index - 1] == null ? `M${point}h0` : `L${point}`;
  };
  find(`#${id} svg`).replaceChildren(
    ...[low, (low + high) / 2, high].flatMap((value) => [
      shape("line", { x1: 46, x2: 356, y1: y(value), y2: y(value) }),
      shape("text", { x: 41, y: y(value) + 3, "text-anchor": "end" }, spell(value)),
    ]),
    shape("text", { x: 46, y: 126 }, clock(start)),
    shape("text", { x: 356, y: 126, "text-anchor": "end" }, clock(end)),
    ...changes.filter((each) => each.time >= start && each.time <= end).flatMap((each) => [
      shape("line", { class: "change", x1: x(each.time), x2: x(each.time), y1: 8, y2: 110 }),
      shape("text", { x: x(each.time) - 3, y: 16, "text-anchor": "end" }, each.kind),
    ]),
    ...others.map(([name, line]) => {
      const path = shape("path", { class: "other", d: line.map(step).join("") });
      path.append(shape("title", {}, name));
      return path;
    }),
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

const spellScores = (scores) => Object.entries(scores).map(([name, value]) => `${name} ${brief(value)}`).join(", ");

const spellLabel = (label) =>
  label.silent ? "silent" : label.match_rate == null ? "none closed" : `${brief(100 * label.match_rate)}%`;

function showLife(status) {
  find("#catch-up").hidden = !status.catch_up;
  if (status.catch_up) {
    const left = status.seconds_left == null ? "" : `, about ${duration(status.seconds_left)} left`;
    find("#catch-up span").textContent = `${status.catch_up.kind} ${Math.floor(100 * status.catch_up.done)}%${left}`;
    find("#catch-up progress").value = status.catch_up.done;
  }
  const difference = (model) =>
    model.reason ?? (model.difference == null ? "" : `${brief(model.difference)} ± ${model.bound == null ? "?" : brief(model.bound)}`);
  const models = Object.entries(status.models);
  find("#models").parentElement.hidden = models.length < 2;
  fill("models", models.map(([name, each]) => [
    name, each.role, spellScores(each.recent_scores), difference(each), each.compared_rows ? count(each.compared_rows) : "",
  ]));
  find("#changes").parentElement.hidden = !status.changes.length;
  const day = (time) => new Date(time * 1000).toLocaleString("en-GB");
  fill("changes", status.changes.slice(-8).reverse().map((each) => [each.commit, day(each.time), each.kind, each.summary]));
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
    ...(Object.keys(status.labels).length ? { Waiting: count(status.rows.waiting) } : {}),
    ...Object.fromEntries(Object.entries(status.labels).map(([name, each]) => [`Labelled: ${name}`, spellLabel(each)])),
    "Drift alarms": count(status.drift_alarms),
    Published: status.version ? `version ${status.version}` : "none",
  };
  const card = ([name, value]) => element("div", element("dt", name), element("dd", value));
  find("#facts").replaceChildren(...Object.entries(facts).map(card));

  const choice = find("#score select");
  const names = Object.keys(status.recent_scores).sort((a, b) => (a === "loss") - (b === "loss"));
  if (choice.length !== names.length) choice.replaceChildren(...names.map((name) => new Option(name, name)));
  chart("lag", status.samples, (sample) => sample.lag, duration, true, status.changes);
  chart("rate", status.samples, (sample) => sample.rate, brief, true, status.changes);
  const challengers = Object.keys(status.models).filter((name) => name !== status.champion);
  const others = challengers.map((name) => [name, (sample) => sample.models[name]?.[choice.value]]);
  chart("score", status.samples, (sample) => sample.scores[choice.value], brief, false, status.changes, others);
  showLife(status);

  fill("commits", status.commits.map((each) => [
    each.commit, clock(each.time), ...[each.trained, each.rejected, each.skipped].map(count), duration(each.seconds), spellScores(each.scores),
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
