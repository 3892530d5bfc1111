"use strict";
// Where the data comes from: the server or, in an exported file, the page itself. Both answer the same questions.

const EXPORTED = parseJson(document.getElementById("exported")?.textContent ?? "null");
/** For each question that takes values, a function of a run's exported data and those values. */
const EXPORTED_ANSWERS = {};

async function get(path, values = {}) {
  const query = new URLSearchParams(Object.entries(values).filter(([, value]) => value != null && value !== ""));
  const response = await fetch(`${path}?${query}`, { signal: AbortSignal.timeout(60_000) });
  if (!response.ok) throw new Error(await response.text());
  return parseJson(await response.text());
}

async function runNames() {
  return EXPORTED ? EXPORTED.map((run) => run.name) : get("runs");
}

async function ask(run, question, values) {
  if (!EXPORTED) return get(`runs/${run.number}/${question}`, values);
  const data = EXPORTED[run.number];
  return question in EXPORTED_ANSWERS ? EXPORTED_ANSWERS[question](data, values) : data[question];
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
