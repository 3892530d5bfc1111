"use strict";
// The first tab: where each run stands, what is wrong with it, and its curves.
// Its address has `from` and `to` (steps), `smooth` (the span of the moving average) and `metrics` (a filter).

/** A metric is in the first section that has its name, up to any "/". The names are in the order of the charts. */
const METRIC_SECTIONS = {
  Reward: ["reward"],
  "Logged by agents": ["log"],
  Learning: [
    "shaped_reward", "kept_reward", "entropy", "kl", "grad_norm", "loss", "lr", "logprob_gap", "lag_mean", "lag_max", "flat_groups",
    "filtered_groups", "sampled_entropy", "ess", "value_error", "replayed", "replay_lag_max", "skipped",
  ],
  "Logged by the algorithm": ["algorithm"],
  Episodes: [
    "reply_tokens", "cut_off", "failed", "truncated", "left_out", "retries", "restarts", "cancelled", "tool_errors", "branches", "episodes",
    "length_bias",
  ],
  "Time and work": [
    "seconds", "wait_seconds", "episode_seconds", "straggler_seconds", "learner_seconds", "update_seconds", "sync_seconds", "tokens",
    "tokens_trained", "tokens_computed", "tokens_wasted", "micro_batch_tokens", "sampler",
  ],
  "By task": [],
  Other: [],
};

/** The section, title and place of a metric's chart, and the task that it is of. */
function placeOf(key, tasks, supervised) {
  const [name, ...rest] = key.split("/");
  const path = rest.join("/");
  const task = tasks.includes(path) ? path : tasks.find((each) => path.startsWith(`${each}/`));
  const titled = (section) => ({ section, title: rest.join(" / ") || "All tasks", order: rest.length, task });
  // The reward of a warm start says nothing, so its loss leads.
  if (supervised && key === "loss") return { section: "Reward", title: key, order: 0 };
  if (supervised && name === "reward") return { section: "Other", title: key, order: 0, task };
  if (name === "reward") return titled("Reward");
  if (name === "log" && path) return titled("Logged by agents");
  if (name === "algorithm" && path) return { ...titled("Logged by the algorithm"), task: null };
  const [section, names] = Object.entries(METRIC_SECTIONS).find(([, each]) => each.includes(name)) ?? ["Other", []];
  if (task && section !== "Time and work") return { section: "By task", title: key, order: 0, task };
  return { section, title: key, order: names.indexOf(name) };
}

class Overview {
  charts = new Map();
  /** The names of the metrics in each array of rows. A run's arrays are replaced when they grow. */
  known = new WeakMap();
  states = h("div.card.states");
  tiles = h("div.tiles");
  diagnosis = h("div.card", { id: "diagnosis" });
  filter = h("input", { type: "search", placeholder: "Filter metrics", ariaLabel: "Filter metrics" });
  smoothing = h("input", { type: "range", min: 0, max: 1, step: 0.04 });
  span = h("span.smoothing-span");
  unzoom = h("button", { onclick: () => address.go({ from: null, to: null }) });
  nothing = h("div.empty");

  constructor(runs) {
    this.runs = runs;
    this.filter.oninput = () => address.amend({ metrics: this.filter.value });
    this.smoothing.oninput = () => address.amend({ smooth: Math.round(this.longestSpan ** this.smoothing.value) });
    this.sections = new Map(Object.keys(METRIC_SECTIONS).map((name) => {
      const [title, cards] = [h("h2", name), h(name === "Reward" ? "div.cards.wide" : "div.cards")];
      return [name, { title, cards, element: h("div.metric-section", title, cards) }];
    }));
    const key = h("span.muted.grow", "Lines are training steps and rings are evaluations. Drag to zoom, or click a step for its episodes.");
    this.element = h("section", this.states, this.tiles, this.diagnosis,
      h("div.bar.chart-controls", this.filter, this.unzoom, key, h("label.muted", "Smoothing", this.smoothing, this.span)),
      [...this.sections.values()].map(({ element }) => element), this.nothing);
  }

  async refresh() {
    this.shown = this.runs.filter((run) => run.shown);
    this.supervised = this.runs.every((run) => run.news.supervised);
    const named = this.runs.length > 1;
    refill(this.tiles, tilesOf(this.shown, this.supervised).map((each) => tile(each, this.shown, named)));
    this.tiles.classList.toggle("several", named);
    this.tick();
    this.plot();
    // The curves come first: the diagnosis would slow their reading down.
    await Promise.all(this.shown.filter((run) => run.news.progress === 1).map((run) => run.diagnose()));
    this.tick();
  }

  /** What changes with the time, even if the journal does not. */
  tick() {
    const named = this.runs.length > 1;
    refill(this.states, this.shown.map((run) => stateCard(run, named)));
    const wasOpen = this.diagnosis.querySelector("details")?.open;
    refill(this.diagnosis, findingsOf(this.shown, named));
    if (wasOpen) this.diagnosis.querySelector("details")?.setAttribute("open", "");
  }

  metricsIn(rows) {
    if (!this.known.has(rows)) {
      const keys = new Set();
      for (const row of rows) for (const key in row) if (typeof row[key] === "number" || row[key] === null) keys.add(key);
      this.known.set(rows, [...keys]);
    }
    return this.known.get(rows);
  }

  /** The place of each metric that gets a chart. */
  places() {
    const keys = new Set(this.shown.flatMap((run) => [...this.metricsIn(run.steps), ...this.metricsIn(run.evaluations)]));
    keys.delete("step");
    const rewards = [...keys].filter((key) => key.startsWith("reward/")).map((key) => key.slice("reward/".length));
    const tasks = rewards.filter((path) => !rewards.some((other) => path.startsWith(`${other}/`)));
    if (tasks.length === 1) keys.delete("reward"); // It would be the task's curve again.
    return new Map([...keys].map((key) => [key, placeOf(key, tasks, this.supervised)]));
  }

  /** What all charts share. With the same range of steps, a curve that ends early is seen to. */
  view() {
    const ends = this.shown.flatMap((run) => [run.steps, run.evaluations].flatMap((rows) => [rows[0], rows.at(-1)]));
    const steps = ends.filter(Boolean).map((row) => row.step);
    const last = Math.max(...steps, 1);
    const zoom = address.getRange();
    const span = Math.max(address.getNumber("smooth") ?? Math.round(last / 25), 1);
    this.longestSpan = Math.max(last / 2, 10);
    if (document.activeElement !== this.smoothing) this.smoothing.value = Math.log(span) / Math.log(this.longestSpan);
    refill(this.span, span > 1 ? counted(span, "step") : "off");
    this.unzoom.hidden = !zoom;
    if (zoom) refill(this.unzoom, `Zoomed to ${stepRange(...zoom)} · Show all`);
    return { runs: this.shown, range: zoom ?? [Math.min(...steps, last - 1), last], span };
  }

  plot() {
    const [places, view, wanted] = [this.places(), this.view(), address.get("metrics")];
    if (this.filter.value !== wanted) this.filter.value = wanted;
    for (const [key, chart] of this.charts) {
      if (chart.section === places.get(key)?.section) continue;
      chart.remove();
      this.charts.delete(key);
    }
    const ordered = [...places].sort(([a, one], [b, other]) => one.order - other.order || a.localeCompare(b, "en", { numeric: true }));
    const filled = new Set();
    ordered.forEach(([key, { section, title, task }], order) => {
      if (!this.charts.has(key)) {
        this.charts.set(key, Object.assign(new MetricChart(key, title, task), { section }));
        this.sections.get(section).cards.append(this.charts.get(key).card);
      }
      const chart = this.charts.get(key);
      chart.card.style.order = order;
      chart.card.hidden = !key.toLowerCase().includes(wanted.toLowerCase());
      if (!chart.card.hidden) filled.add(section);
      chart.show(view);
    });
    for (const [name, { element }] of this.sections) element.hidden = !filled.has(name);
    refill(this.sections.get("Reward").title, this.supervised ? "Loss" : "Reward");
    this.nothing.hidden = filled.size > 0;
    refill(this.nothing, places.size ? `No metric has “${wanted}” in its name.` : "The curves begin with the first step or evaluation.");
  }
}
