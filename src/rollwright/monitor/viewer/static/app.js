"use strict";
// Puts the tabs together, and keeps them up to date.

const POLL_MILLISECONDS = 2000;
const TABS = { overview: ["Overview", Overview], timeline: ["Timeline", Timeline], episodes: ["Episodes", Episodes], settings: ["Settings", Details] };

class App {
  pickers = [];

  async start() {
    this.runs = (await runNames()).map((name, number) => new Run(name, number));
    this.run = this.runs[0];
    document.title = `${this.runs.map((run) => run.name).join(", ")} · Rollwright`;
    this.tabs = new Map(Object.entries(TABS).map(([name, [, Tab]]) => [name, new Tab(this.runs, this)]));
    await Promise.all(this.runs.map((run) => run.poll()));
    fill(document.querySelector("main"), [...this.tabs.values()].map((tab) => tab.element));
    document.getElementById("theme").onclick = () => address.amend({ theme: this.theme === "dark" ? "light" : "dark" });
    address.onchange = () => this.route();
    this.route();
    if (!EXPORTED) this.follow();
  }

  /** Shows what the address says. */
  route() {
    const dark = address.get("theme") ? address.get("theme") === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    if (this.theme !== (dark ? "dark" : "light")) for (const tab of this.tabs.values()) tab.retheme?.();
    this.theme = document.documentElement.dataset.theme = dark ? "dark" : "light";
    this.run = this.runs.find((run) => run.name === address.get("run")) ?? this.runs[0];
    for (const picker of this.pickers) picker.value = this.run.name;
    const current = this.tabs.has(address.tab) ? address.tab : "overview";
    const link = ([name, [title]]) => h("a", { href: address.linkBackTo(name), ariaCurrent: name === current ? "page" : null }, title);
    fill(document.getElementById("tabs"), Object.entries(TABS).map(link));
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
        if (changed.includes(true) || this.problem) await this.tab.refresh();
        this.problem = null;
        // While the curves are being looked at, so that the other tabs are ready.
        while (this.run.index.progress < 1 && !behind && !this.tab.reading) await this.run.readEpisodes();
      } catch (error) {
        this.problem = error instanceof TypeError ? "The viewer does not answer. Is `rollwright view` still running?" : error.message;
      }
      this.header();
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
    const toggle = (run) => {
      run.shown = !run.shown || this.runs.length === 1;
      this.header();
      this.tab.refresh();
    };
    const chip = (run) =>
      h("button", { ariaPressed: `${run.shown}`, title: "Show or hide its curves", onclick: () => toggle(run) },
        dot(run.colour), run.name, h(run.state === "live" ? "span.muted.live" : "span.muted", run.state));
    const problems = new Set([this.problem, ...this.runs.flatMap((run) => [run.news.error, run.index.error])]);
    const content = JSON.stringify([...problems, this.runs.map((run) => [run.shown, run.state])]);
    if (content === this.headerContent) return;
    this.headerContent = content;
    fill(document.getElementById("runs"), this.runs.map(chip));
    fill(document.getElementById("alerts"), [...problems].filter(Boolean).map((text) => h("div", text)));
  }

  /** The timeline and the episodes show one run at a time, and the same one. */
  runPicker() {
    const names = this.runs.map((run) => [run.name, run.name]);
    const picker = select("Run", names, () => address.open(address.linkTo(address.tab, { run: picker.value })));
    this.pickers.push(picker);
    return this.runs.length > 1 && picker;
  }

  openEpisode(episode) {
    address.open(address.linkTo("episodes", { episode: episode.id }));
    this.tab.open?.(episode);
  }
}

const app = new App();
addEventListener("unhandledrejection", (event) => {
  app.problem = `${event.reason?.message ?? event.reason}`;
  fill(document.getElementById("alerts"), h("div", app.problem));
  app.headerContent = null;
});
app.start();
