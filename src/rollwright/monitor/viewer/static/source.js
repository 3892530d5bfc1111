"use strict";
// Where the data comes from: the server or, in an exported file, the page itself. Both answer the same questions.

const EXPORTED = JSON.parse(document.getElementById("exported")?.textContent ?? "null");

async function get(path, values = {}) {
  const query = new URLSearchParams(Object.entries(values).filter(([, value]) => value != null && value !== ""));
  const response = await fetch(`${path}?${query}`, { signal: AbortSignal.timeout(60_000) });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

async function runNames() {
  return EXPORTED ? EXPORTED.map((run) => run.name) : get("runs");
}

async function ask(run, question, values) {
  if (!EXPORTED) return get(`runs/${run.number}/${question}`, values);
  const data = EXPORTED[run.number];
  if (question === "group") return data.groups[values.name] ?? [];
  return question === "episodes" ? exportedEpisodes(data, values) : data[question];
}

/** If it is an image in a message, or in an example. */
function digestOf(value) {
  const digest = value?.type === "image" ? value.digest : value?.$image;
  return typeof digest === "string" && /^[0-9a-f]{64}$/.test(digest) ? digest : null;
}

function imageAddress(run, digest) {
  return EXPORTED ? EXPORTED[run.number].images[digest] : `runs/${run.number}/image?digest=${digest}`;
}

function exportedEpisodes(data, query) {
  const wanted = (row) => ["split", "task", "status", "step"].every((key) => !query[key] || query[key] === `${row[key]}`);
  const rows = data.rows.filter(wanted);
  if (query.order !== "oldest") rows.reverse();
  const sign = { best: -1, worst: 1 }[query.order];
  const rank = (row) => (row.reward === null ? Number.MAX_VALUE : sign * row.reward);
  if (sign) rows.sort((a, b) => rank(a) - rank(b));
  const strings = (value) => {
    if (!value || typeof value !== "object") return [value];
    if (value.type === "text" && "text" in value) return strings(value.text);
    return digestOf(value) ? [] : Object.values(value).flatMap(strings);
  };
  const needle = query.text.toLowerCase();
  const found = rows.flatMap((row) => {
    if (!needle) return [row];
    const { id, reason, example, info, turns } = data.groups[row.group].find((episode) => episode.id === row.id);
    const said = turns.map((turn) => [turn.text, turn.reasoning, turn.tool_calls, turn.messages.map((m) => m.content)]);
    const place = (text) => (typeof text === "string" ? text.toLowerCase().indexOf(needle) : -1);
    const text = strings([said, id, reason, example, info]).find((each) => place(each) >= 0);
    return text ? [{ ...row, preview: text.slice(Math.max(place(text) - 20, 0)).slice(0, 160) }] : [];
  });
  return { rows: found, total: rows.length, next: null };
}

/** All that the page knows about one run. */
class Run {
  steps = [];
  evaluations = [];
  findings = [];
  news = {};
  index = { progress: 0, tasks: [] };
  shown = true;

  constructor(name, number) {
    Object.assign(this, { name, number, colour: `run${number % 8}` });
  }

  /** Asks only for what is new, and says whether the journal has changed. */
  async poll() {
    const before = this.news;
    const seen = { reading: before.reading, steps: this.steps.length, evaluations: this.evaluations.length };
    const news = (this.news = await ask(this, "news", seen));
    const same = news.reading === before.reading;
    for (const key of ["steps", "evaluations"]) {
      if (!same || news[key].length) this[key] = (same ? this[key] : []).concat(news[key]);
    }
    return !same || news.position !== before.position || news.steps.length + news.evaluations.length > 0;
  }

  async diagnose() {
    const steps = this.steps;
    if (this.diagnosed !== steps) this.findings = await ask(this, "findings");
    this.diagnosed = steps;
  }

  /** Has the server read on in the episodes for a moment, and says whether there is more to read. */
  async readEpisodes() {
    this.index = await ask(this, "indexed");
    return this.index.progress < 1;
  }

  get state() {
    if (this.news.finished) return "finished";
    if (EXPORTED) return "unfinished";
    if (this.news.idle_seconds == null) return "not started";
    return this.news.idle_seconds < 120 ? "live" : `quiet for ${duration(this.news.idle_seconds)}`;
  }

  get reading() {
    return this.index.progress < 1 ? ` · reading the journal, ${Math.floor(100 * this.index.progress)}%` : "";
  }
}
