"use strict";
// The first tab: where each run stands, what is wrong with it, and its curves.

const LEADING_METRICS = [
  "shaped_reward", "kept_reward", "filtered_groups", "entropy", "kl", "reply_tokens", "grad_norm", "seconds", "loss",
  "logprob_gap", "lag_mean", "flat_groups",
];

function change(rows, key, span) {
  const values = rows.map((row) => row[key]).filter((value) => value != null);
  const count = Math.max(Math.min(span, Math.floor(values.length / 2)), 1);
  const mean = (some) => (some.length ? sum(some) / some.length : null);
  return [number(mean(values.slice(-count))), values.length > 1 && `from ${number(mean(values.slice(0, count)))}`];
}

const REWARD_TILES = [
  ["Reward, last steps", (run) => change(run.steps, "reward", 5)],
  ["Reward, evaluation", (run) => change(run.evaluations, "reward", 1)],
];

const tilesOf = (supervised) => [
  ["Steps", (run) => [number(run.steps.length), run.steps.length > 0 && `in ${duration(sum(run.steps.map((row) => row.seconds)))}`]],
  ...(supervised ? [["Loss, last steps", (run) => change(run.steps, "loss", 5)]] : REWARD_TILES),
  ["Episodes trained on", (run) => [number(sum(run.steps.map((row) => (row.episodes ?? 0) - (row.failed ?? 0))))]],
  ["Step time, median", (run) => [duration(run.steps.map((row) => row.seconds).sort((a, b) => a - b)[run.steps.length >> 1])]],
];

class Overview {
  charts = new Map();
  tiles = h("div.tiles");
  diagnosis = h("div.card", { id: "diagnosis" });
  title = h("h2");
  leading = h("div.cards.wide");
  others = h("div.cards");
  smoothing = h("input", { type: "range", min: 0, max: 1, step: 0.02, value: 0.3, oninput: () => this.plot() });
  filter = h("input", { type: "search", placeholder: "Filter metrics", oninput: () => this.plot() });

  constructor(runs) {
    this.runs = runs;
    const key = h("span.muted.grow", "Lines are training steps, rings are evaluations. Drag to zoom, double-click to go back.");
    this.element = h(
      "section",
      this.tiles,
      this.diagnosis,
      h("div.bar", this.title, key, h("label.muted", "Smoothing", this.smoothing)),
      this.leading,
      h("div.bar", h("h2.grow", "Other metrics"), this.filter),
      this.others,
    );
  }

  async refresh() {
    const shown = this.runs.filter((run) => run.shown);
    const several = this.runs.length > 1;
    const figure = (run, [value, note]) => h("div", several && dot(run.colour), h("b", value), h("span.muted", note));
    // The reward of a warm start says nothing, so its loss leads.
    const supervised = this.runs.every((run) => run.news.supervised);
    if (supervised !== this.supervised) this.retheme();
    this.supervised = supervised;
    fill(this.title, supervised ? "Loss" : "Reward");
    fill(this.tiles, tilesOf(supervised).map(([name, of]) => h("div.card", h("div.muted", name), shown.map((run) => figure(run, of(run))))));
    this.tiles.classList.toggle("several", several);
    this.explain(shown);
    this.plot();
    await Promise.all(shown.map((run) => run.diagnose()));
    this.explain(shown);
  }

  explain(shown) {
    const rank = ({ finding }) => 2 * !finding.active + (finding.severity !== "warning");
    const all = shown.flatMap((run) => run.findings.map((finding) => ({ run, finding }))).sort((a, b) => rank(a) - rank(b));
    const warnings = all.filter((each) => rank(each) === 0).length;
    let verdict = warnings ? `${warnings} to look at` : "No fault stands out.";
    if (!shown.every((run) => run.diagnosed)) verdict = "Looking…";
    else if (!shown.some((run) => run.steps.length)) verdict = "It begins with the first step.";
    const line = ({ run, finding: { active, severity, text, first_step: first, last_step: last } }) =>
      h(
        active ? "div.finding" : "div.finding.past",
        h(active ? `span.badge.${severity}` : "span.badge", active ? severity : "over"),
        h("span", this.runs.length > 1 && [dot(run.colour), h("b", run.name), " "],
          text.split("`").map((part, place) => (place % 2 ? h("code", part) : part))),
        h("span.muted", first === last ? `step ${last}` : `steps ${first}–${last}`),
      );
    fill(this.diagnosis, h("div.bar", h("h2", "Diagnosis"), h("span.muted", verdict)), all.map(line));
  }

  plot() {
    const keys = new Set(["reward"]);
    const rows = this.runs.flatMap((run) => [...run.steps, ...run.evaluations]);
    for (const row of rows) {
      for (const key in row) if (key !== "step" && typeof row[key] === "number") keys.add(key);
    }
    const isReward = (key) => key.split("/")[0] === "reward";
    const leads = (key) => (this.supervised ? key === "loss" : isReward(key));
    // A lone task would repeat the curve of all tasks, and a lone part that of its task.
    for (const key of [...keys].filter(isReward)) {
      const total = key.slice(0, key.lastIndexOf("/"));
      const repeats = key !== "reward" && rows.every((row) => (row[key] ?? null) === (row[total] ?? null));
      if (repeats) keys.delete(total === "reward" ? total : key);
    }
    const rank = (key) => (leads(key) ? key.split("/").length : LEADING_METRICS.indexOf(key) + 1 || 99);
    for (const key of this.charts.keys()) if (!keys.has(key)) this.drop(key);
    [...keys].sort((a, b) => rank(a) - rank(b) || a.localeCompare(b)).forEach((key, order) => {
      if (!this.charts.has(key)) {
        const title = isReward(key) && !this.supervised ? key.split("/").slice(1).join(" / ") || "All tasks" : key;
        this.charts.set(key, new MetricChart(key, title, this.runs));
        (leads(key) ? this.leading : this.others).append(this.charts.get(key).card);
      }
      const chart = this.charts.get(key);
      chart.card.style.order = order;
      chart.card.hidden = !leads(key) && !key.toLowerCase().includes(this.filter.value.toLowerCase());
      chart.update(Number(this.smoothing.value));
    });
  }

  drop(key) {
    this.charts.get(key).remove();
    this.charts.delete(key);
  }

  retheme() {
    for (const key of this.charts.keys()) this.drop(key);
  }
}
