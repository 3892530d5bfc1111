"use strict";
// Puts the tabs together, and keeps them up to date with the address and with the runs.
//
// dom.js, format.js  Elements, and numbers as text
// address.js         The view's state, in the address
// source.js          A run's data, from the server or from an exported file
// overview.js        The Overview tab, with state.js, charts.js and axes.js
// timeline.js        The Timeline tab, with timeline_drawing.js
// episodes.js        The Episodes tab, which maps its own files
// settings.js        The Settings tab

const POLL_MILLISECONDS = 2000;
/** A tab has an `element`, and a `refresh` that is called when the address or a journal has changed. */
const TABS = {
  overview: ["Overview", Overview],
  timeline: ["Timeline", Timeline],
  episodes: ["Episodes", Episodes],
  settings: ["Settings", SettingsTab],
};
const PREFERS_DARK = matchMedia("(prefers-color-scheme: dark)");

function applyTheme() {
  const dark = address.get("theme") ? address.get("theme") === "dark" : PREFERS_DARK.matches;
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  document.getElementById("theme").onclick = () => address.amend({ theme: dark ? "light" : "dark" });
}

/** What an exported file left out. */
function sampleNotice(run, named) {
  const { held, total, sample, images_left_out: images } = EXPORTED[run.number];
  if (held === total && !images) return null;
  const row = (kind) => h("tr", [kind.task, kind.split, kind.status, `${number(kind.held)} of ${number(kind.total)}`].map((text) => h("td", text)));
  const lacking = images ? `, and lacks ${number(images)} of their images` : "";
  return h("details",
    h("summary", `This file holds ${number(held)} of the ${counted(total, "episode")} of ${named ? run.name : "the run"}${lacking}. The curves are whole.`),
    h("table", h("thead", h("tr", ["Task", "Split", "Status", "In this file"].map((text) => h("th", text)))), h("tbody", sample.map(row))));
}

class App {
  pickers = [];

  async start() {
    applyTheme();
    const runs = (await runNames()).map((name, number) => new Run(name, number));
    await Promise.all(runs.map((run) => run.poll()));
    this.runs = runs;
    document.title = `${runs.map((run) => run.name).join(", ")} · Rollwright`;
    this.tabs = new Map(Object.entries(TABS).map(([name, [, Tab]]) => [name, new Tab(runs, this)]));
    fill(document.querySelector("main"), [...this.tabs.values()].map((tab) => tab.element));
    if (EXPORTED) fill(document.getElementById("sample"), runs.map((run) => sampleNotice(run, runs.length > 1)));
    address.onchange = PREFERS_DARK.onchange = () => this.route();
    this.route();
    if (!EXPORTED) this.follow();
  }

  /** Shows what the address says. */
  route() {
    applyTheme();
    this.run = this.runs.find((run) => run.name === address.get("run")) ?? this.runs[0];
    for (const picker of this.pickers) picker.value = this.run.name;
    const hidden = address.get("hide").split(",");
    for (const run of this.runs) run.shown = !hidden.includes(`${run.number}`);
    const current = this.tabs.has(address.tab) ? address.tab : "overview";
    const link = ([name, [title]]) => h("a", { href: address.linkBackTo(name), ariaCurrent: name === current ? "page" : null }, title);
    refill(document.getElementById("tabs"), Object.entries(TABS).map(link));
    this.tab = this.tabs.get(current);
    for (const tab of this.tabs.values()) tab.element.hidden = tab !== this.tab;
    hideTip();
    this.header();
    this.tab.refresh();
  }

  async follow() {
    for (;;) {
      const behind = !this.problem && this.runs.some((run) => run.news.progress < 1);
      await new Promise((resolve) => setTimeout(resolve, behind ? 0 : POLL_MILLISECONDS));
      if (document.hidden && !behind) continue;
      try {
        const changed = await Promise.all(this.runs.map((run) => run.poll()));
        for (const run of this.runs) run.reached = true;
        if (changed.includes(true) || this.problem) await this.tab.refresh();
        this.problem = null;
        // While the curves are being looked at, so that the other tabs are ready.
        while (this.run.index.progress < 1 && !behind && !this.tab.reading) await this.run.readEpisodes();
      } catch (error) {
        for (const run of this.runs) run.reached = false;
        this.problem = error instanceof TypeError ? "The viewer does not answer. Is `rollwright view` still running?" : error.message;
      }
      this.header();
      this.tab.tick?.();
    }
  }

  /** Calls `show` as the episodes of the chosen run are read, until all are or the tab is left. */
  async whileReading(tab, show) {
    const reading = (tab.reading = {});
    try {
      for (let more = true, turn = 0; more && tab === this.tab && tab.reading === reading; turn++) {
        more = await this.run.readEpisodes();
        if (!more || turn % 4 === 0) await show();
      }
    } finally {
      if (tab.reading === reading) tab.reading = null;
    }
  }

  header() {
    const runs = this.runs ?? [];
    const toggle = (run) => {
      const hidden = runs.filter((each) => (each === run ? each.shown : !each.shown));
      if (hidden.length < runs.length) address.go({ hide: hidden.map((each) => each.number).join(",") });
    };
    const chip = (run) => {
      const content = [dot(run.colour), run.name, stateBadge(run)];
      if (runs.length === 1) return h("span.chip", content);
      return h("button.chip", { ariaPressed: `${run.shown}`, title: "Show or hide its curves", onclick: () => toggle(run) }, content);
    };
    const wanted = address.get("run");
    const problems = new Set([
      this.problem,
      this.run && wanted && wanted !== this.run.name && `The address is of a run named ${wanted}, which is not here. This is ${this.run.name}.`,
      ...runs.flatMap((run) => [run.news.error, run.index.error]),
    ]);
    refill(document.getElementById("runs"), runs.map(chip));
    refill(document.getElementById("alerts"), [...problems].filter(Boolean).map((text) => h("div", withCode(text))));
  }

  /** The timeline and the episodes show one run at a time, and the same one. */
  runPicker() {
    const names = this.runs.map((run) => [run.name, run.name]);
    const picker = select("Run", names, () => address.open(address.linkTo(address.tab, { run: picker.value })));
    this.pickers.push(picker);
    return this.runs.length > 1 && picker;
  }
}

const app = new App();
addEventListener("unhandledrejection", (event) => {
  app.problem = `${event.reason?.message ?? event.reason}`;
  app.header();
});
app.start();
