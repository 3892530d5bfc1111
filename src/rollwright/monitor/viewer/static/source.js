"use strict";
// Where the data comes from: the server or, in an exported file, the page itself. Both answer the same questions.

const EXPORTED = parseJson(document.getElementById("exported")?.textContent ?? "null");
/** For each question that takes values, a function of a run's exported data and those values. */
const EXPORTED_ANSWERS = {};

async function get(path, values = {}) {
  const query = new URLSearchParams(Object.entries(values).filter(([, value]) => value != null && value !== ""));
  const response = await fetch(`${path}?${query}`, { signal: AbortSignal.timeout(60_000) });
  if (response.status === 403) throw new Error("Another viewer now has this port. Open the address that it printed.");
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
  secondsLeft = null;
  news = {};
  index = { progress: 0, tasks: [] };
  shown = true;
  /** False while the server does not answer, when nothing tells whether the run is still live. */
  reached = true;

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
    const summary = ({ reading, position, evidence, state, held, best }) =>
      JSON.stringify([reading, position, evidence, state, held, best]);
    return summary(news) !== summary(before) || news.steps.length + news.evaluations.length > 0;
  }

  async diagnose() {
    const evidence = `${this.news.reading} ${this.news.evidence}`;
    if (this.diagnosed === evidence) return;
    const answer = await ask(this, "diagnosis");
    Object.assign(this, { findings: answer.findings, secondsLeft: answer.seconds_left, diagnosed: evidence });
  }

  /** Has the server read on in the episodes for a moment, and says whether there is more to read. */
  async readEpisodes() {
    this.index = await ask(this, "indexed");
    return this.index.progress < 1;
  }

  /** Whether the Episodes tab would list any with these fields. An exported file has only some of the run's. */
  offersEpisodes(fields) {
    const matches = (row) => Object.entries(fields).every(([name, value]) => value == null || row[name] === value);
    return !EXPORTED || EXPORTED[this.number].rows.some(matches);
  }

  get lastStep() {
    return this.steps.at(-1)?.step ?? 0;
  }

  get state() {
    const { name } = this.news.state;
    if (name === "live" && EXPORTED) return "unfinished";
    return name === "live" && !this.reached ? "unknown" : name;
  }
}

/** `progress` must be from no later than the answer that it qualifies, or a partial answer would look final. */
function readingNote(progress) {
  return progress < 1 ? ` · reading the journal, ${percent(progress)}` : "";
}
