"use strict";
// The episode browser: filters and search over a list, and the chosen episode's group beside it.

const PAGE_ROWS = 50;

class Episodes {
  asked = 0;
  count = h("div.muted", { id: "count" });
  rows = h("div");
  more = h("button", { hidden: true, onclick: () => this.load(this.page) }, "Show more");
  group = new GroupView();

  constructor(runs, app) {
    this.app = app;
    const load = () => this.load();
    const soon = () => (clearTimeout(this.timer), (this.timer = setTimeout(load, 200)));
    const named = (all, names) => [["", all], ...names.map((name) => [name, name])];
    this.fields = {
      text: h("input.grow", { type: "search", placeholder: "Search replies, prompts, examples and errors", oninput: soon }),
      split: select("Split", named("Train and eval", ["train", "eval"]), load),
      task: select("Task", named("All tasks", []), load),
      status: select("Status", named("Any status", ["ok", "truncated", "filtered", "failed", "cancelled"]), load),
      step: h("input", { type: "number", min: 0, placeholder: "Step", oninput: soon }),
      order: select("Order", [["newest", "Newest first"], ["oldest", "Oldest first"], ["best", "Highest reward"], ["worst", "Lowest reward"]], load),
    };
    this.list = h("div.card.list", this.count, this.rows, this.more);
    this.element = h("section", h("div.bar", app.runPicker(), Object.values(this.fields)), h("div.browser", this.list, this.group.element));
  }

  async refresh() {
    if (this.run !== this.app.run) {
      Object.assign(this, { run: this.app.run, chosen: null, page: null, untrained: null, content: null });
      this.fields.task.length = 1;
      fill(this.group.element);
    }
    await this.app.whileReading(this, async () => {
      const known = [...this.fields.task.options].map((option) => option.value);
      for (const value of this.run.index.tasks) if (!known.includes(value)) this.fields.task.append(h("option", { value }, value));
      // New episodes must not move a list that somebody is reading, nor start a long search again and again.
      const whole = this.run.index.progress === 1;
      const stale = this.fields.text.value ? whole && this.partial : this.list.scrollTop === 0;
      const waiting = this.untrained;
      if (!this.page || stale) await this.load();
      if (waiting && waiting === this.untrained) await this.open(waiting); // Its group and advantages may have come.
    });
  }

  /** Starts the list again or, given the last page, goes on from it. A search takes as many requests as it needs. */
  async load(page) {
    const asked = ++this.asked;
    const query = Object.fromEntries(Object.entries(this.fields).map(([key, field]) => [key, field.value]));
    if (!page) this.partial = this.run.index.progress < 1;
    this.more.hidden = true;
    let added = 0;
    do {
      const first = !page;
      page = await ask(this.run, "episodes", { ...query, offset: page?.next, among: page?.among });
      if (asked !== this.asked) return;
      if (first) fill(this.rows);
      this.rows.append(...page.rows.map((row) => this.row(row)));
      added += page.rows.length;
      this.page = page;
      fill(this.count, this.describe(page, query.text));
      if (!this.chosen && added) await this.open(page.rows[0]);
    } while (page.next !== null && added < PAGE_ROWS);
    this.more.hidden = page.next === null;
  }

  describe({ total, next }, text) {
    const among = next === null ? number(total) : `the first ${number(next)} of ${number(total)}`;
    const data = EXPORTED?.[this.run.number];
    const sample = data?.total > data?.rows.length ? ` · a sample of the run's ${number(data.total)}` : "";
    return `${text ? `${this.rows.children.length} found in ${among}` : number(total)} episodes${sample}${this.run.reading}`;
  }

  row(row) {
    const where = [row.task, row.step !== null && `step ${row.step}`].filter(Boolean).join(" · ");
    return h(
      "button.row",
      { value: row.id, ariaCurrent: row.id === this.chosen ? "true" : null, onclick: () => this.open(row) },
      h("span.bar", h("b", row.id), h("span.muted.grow", where), row.status !== "ok" && statusBadge(row.status), h("b", number(row.reward))),
      h("span.preview", row.preview || "–"),
    );
  }

  async open({ id, group }) {
    [this.chosen, this.untrained] = [id, null];
    for (const row of this.rows.children) row.ariaCurrent = row.value === id ? "true" : null;
    const run = this.run;
    const episodes = await ask(run, "group", { name: group });
    if (this.chosen !== id || this.run !== run) return;
    if (episodes.every((episode) => episode.step === null)) this.untrained = { id, group };
    const content = JSON.stringify([id, episodes]);
    if (content !== this.content) this.group.show(run, episodes, id);
    this.content = content;
  }
}
