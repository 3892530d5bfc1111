"use strict";
// The Episodes tab. It shows the list or, if the address names one, an episode.
//
// episode_list.js        Filters, search, and rows that keep up with a live run
// episode_page.js        An episode's score, the ways to its neighbours, and the controls
// episode_transcript.js  Its messages and replies, with their folds
// episode_tokens.js      The exact tokens of a reply, and their colours
// episode_outline.js     Its turns as a tree
// episode_comparison.js  The episodes to set beside it: its group, or its example in other evaluations

class Episodes {
  constructor(runs, app) {
    this.app = app;
    this.list = new EpisodeList(app);
    this.page = new EpisodePage(app, this.list);
    this.element = h("section.episodes", this.list.element, this.page.element);
    addEventListener("keydown", (event) => this.onKey(event));
    // The header wraps in a narrow window, and alerts come and go above the tab.
    new ResizeObserver(() => this.fit()).observe(document.body);
  }

  async refresh() {
    this.show();
    await this.app.whileReading(this, () => this.shown.follow());
  }

  show() {
    const before = this.shown;
    this.shown = address.get("episode") ? this.page : this.list;
    for (const view of [this.list, this.page]) view.element.hidden = view !== this.shown;
    this.fit();
    this.list.show();
    if (this.shown === this.page) this.page.show();
    else if (before === this.page) this.list.returnTo(this.page.episode);
  }

  /** The tab fills the rest of the window, and its parts scroll inside it. */
  fit() {
    if (!this.element.hidden) this.element.style.setProperty("--above", `${this.element.offsetTop}px`);
  }

  onKey(event) {
    if (this.element.hidden || event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]"))
      return;
    if (event.target.matches("input, select")) {
      if (event.key !== "Escape") return;
      event.preventDefault(); // Or a search field would be emptied.
      event.target.blur();
    } else if (this.shown && Object.hasOwn(this.shown.keys, event.key)) {
      event.preventDefault();
      this.shown.keys[event.key]();
    }
  }
}
