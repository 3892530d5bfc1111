"use strict";
// The list of episodes. It is fetched a page at a time, and afterwards asks only for what has changed.

const PAGE_ROWS = 50;
/** More new rows than this are not slipped in above a reader. A button offers them. */
const MOST_NEW_ROWS = 500;
const TYPING_MILLISECONDS = 200;
const EPISODE_STATUSES = ["ok", "truncated", "filtered", "failed", "cancelled", "retried"];
const EPISODE_ORDERS = {
  newest: "Newest first",
  oldest: "Oldest first",
  best: "Highest reward",
  worst: "Lowest reward",
};

/** What has been fetched for one run and one query. */
class Listing {
  /** By their numbers. */
  rows = new Map();
  wanted = PAGE_ROWS;
  /** The server's first answer since the rows were last brought up to date, and its latest. */
  first = null;
  latest = null;
  /** The rank up to which rows were looked at. Null once that is all of them. */
  next = undefined;
  progress = 0;
  stale = false;
  overrun = false;

  constructor(run, query) {
    Object.assign(this, { run, query });
  }

  get sorted() {
    return [...this.rows.values()].sort(compareRanks);
  }

  get lacksRows() {
    return this.next !== null && this.rows.size < this.wanted && !this.overrun;
  }

  async ask(after, more) {
    this.latest = await ask(this.run, "episodes", {
      ...this.query,
      after_reward: after?.[0],
      after_number: after?.[1],
      ...more,
    });
    return this.latest;
  }

  async extend() {
    const page = await this.ask(this.next);
    this.first ??= page;
    Object.assign(this, { next: page.next, progress: page.progress });
    for (const row of page.rows) this.rows.set(row.number, row);
  }

  /** Takes in what was added or has changed. With more than `most` such rows, it gives up and is `overrun`. */
  async update(most, isWanted) {
    this.stale = false;
    if (this.overrun) return this.ask(null, { since: this.latest.revision }); // Only for the count.
    const { revision, reading } = this.first;
    const news = {
      since: revision,
      known: this.latest.known,
      until_reward: this.next?.[0],
      until_number: this.next?.[1],
    };
    const first = await this.ask(null, news);
    const found = [...first.rows];
    for (let page = first; page.next !== null && found.length <= most;) {
      if (!isWanted()) return;
      page = await this.ask(page.next, news);
      found.push(...page.rows);
    }
    this.overrun = found.length > most || first.reading !== reading;
    if (this.overrun) return;
    this.first = first;
    for (const changed of first.changed) this.rows.delete(changed);
    for (const row of found) this.rows.set(row.number, row);
  }
}

class EpisodeList {
  count = h("span.muted", { id: "count", role: "status" });
  rows = h("div");
  /** The link of each row that is shown, by its number. */
  links = new Map();
  note = h("div.empty");
  more = h("button.more", { onclick: () => this.showMore() }, "Show more");
  newer = h("button", { hidden: true, onclick: () => this.startOver() }, "Show new episodes");
  keys = { "/": () => this.fields.text.focus(), j: () => this.moveFocus(1), k: () => this.moveFocus(-1) };

  constructor(app) {
    this.app = app;
    const chosen = () => address.go(this.typed());
    const typing = () => {
      clearTimeout(this.timer);
      this.timer = setTimeout(() => {
        this.timer = null;
        if (address.tab === "episodes") address.amend(this.typed());
      }, TYPING_MILLISECONDS);
    };
    const named = (all, names) => [["", all], ...names.map((name) => [name, name])];
    const placeholder = "Search replies, prompts, examples, output and errors";
    this.fields = {
      text: h("input.grow", { type: "search", ariaLabel: "Search", placeholder, oninput: typing }),
      split: select("Split", named("Train and eval", ["train", "eval"]), chosen),
      task: select("Task", named("All tasks", []), chosen),
      status: select("Status", named("Any status", EPISODE_STATUSES), chosen),
      step: h("input", { type: "number", min: 0, ariaLabel: "Step", placeholder: "Step", oninput: typing }),
      order: select("Order", Object.entries(EPISODE_ORDERS), chosen),
    };
    const titles = ["Episode", "Task", "Step", "Status", "Reward", "Turns", "Time"].map((title) => h("span", title));
    const heading = h("div.row-titles", titles, h("span.bar", this.count, h("span.grow"), this.newer));
    this.scroller = h(
      "div.card.episode-rows",
      { onscroll: () => this.onScroll() },
      heading,
      this.rows,
      this.note,
      this.more,
    );
    this.element = h("div.episode-list", h("div.bar", app.runPicker(), Object.values(this.fields)), this.scroller);
  }

  typed() {
    const values = Object.fromEntries(Object.entries(this.fields).map(([name, field]) => [name, field.value]));
    return { ...values, order: values.order === "newest" ? null : values.order };
  }

  /** Anybody may have written the address, so what the server would refuse is left out. */
  query() {
    const query = Object.fromEntries(Object.keys(this.fields).map((name) => [name, address.get(name)]));
    if (!Object.hasOwn(EPISODE_ORDERS, query.order)) query.order = "newest";
    query.step = /^-?\d{1,15}$/.test(query.step) ? `${Number(query.step)}` : "";
    return query;
  }

  show() {
    const query = this.query();
    if (this.listing?.run !== this.app.run || JSON.stringify(query) !== JSON.stringify(this.listing.query)) {
      this.listing = new Listing(this.app.run, query);
      this.showFilters();
      this.startOver();
    } else this.draw();
  }

  /** The journal has been read further. */
  follow() {
    this.showFilters();
    this.listing.stale = !EXPORTED;
    this.draw();
    this.fetch(); // A search may take long, and nothing else is to wait for it.
  }

  showFilters() {
    const { run, query } = this.listing;
    const tasks = [...new Set(["", ...run.index.tasks, query.task])];
    if (JSON.stringify(tasks) !== JSON.stringify([...this.fields.task.options].map((option) => option.value))) {
      fill(
        this.fields.task,
        tasks.map((value) => h("option", { value }, value || "All tasks")),
      );
    }
    for (const [name, field] of Object.entries(this.fields)) {
      const beingTyped = this.timer && field.matches("input");
      if (!beingTyped && field.value !== query[name]) field.value = query[name];
    }
  }

  startOver() {
    this.listing = new Listing(this.listing.run, this.listing.query);
    this.scroller.scrollTop = this.leftAt = 0;
    this.draw();
    this.fetch();
  }

  /** One request at a time, until the listing has what is wanted of it or another has taken its place. */
  fetch() {
    const listing = this.listing;
    const isWanted = () => listing === this.listing;
    const work = async () => {
      while (isWanted() && (listing.lacksRows || listing.stale)) {
        if (listing.lacksRows) await listing.extend();
        else await listing.update(this.isUntouched() ? PAGE_ROWS : MOST_NEW_ROWS, isWanted);
        if (!isWanted()) return;
        if (
          this.isUntouched() &&
          (listing.overrun || listing.rows.size > listing.wanted + MOST_NEW_ROWS) &&
          !EXPORTED
        ) {
          this.listing = new Listing(listing.run, listing.query); // The old rows stay in sight until it has some.
          return this.fetch();
        }
        this.draw();
      }
    };
    listing.fetching ??= work().finally(() => (listing.fetching = null));
    return listing.fetching;
  }

  isUntouched() {
    return !this.leftAt && !this.rows.contains(document.activeElement);
  }

  showMore() {
    this.listing.wanted = this.listing.rows.size + PAGE_ROWS;
    this.listing.overrun = false;
    return this.fetch();
  }

  onScroll() {
    if (this.element.hidden) return;
    const { scrollTop, scrollHeight, clientHeight } = this.scroller;
    this.leftAt = scrollTop;
    if (scrollTop > 0 && scrollHeight - scrollTop < 1.5 * clientHeight && !this.more.hidden) this.showMore();
  }

  /** Rows that stay are not built again, and the one at the top of the window stays there. */
  draw() {
    const { rows, next, overrun, lacksRows, latest } = this.listing;
    if (this.element.hidden) return;
    const focused = this.rows.contains(document.activeElement) ? document.activeElement : null;
    const inSight = this.leftAt ? [...this.rows.children].slice(firstInSight(this.scroller, this.rows.children)) : [];
    const anchor = inSight.find((link) => `${rows.get(link.row.number)?.rank}` === `${link.row.rank}`);
    const anchorTop = anchor?.offsetTop;
    const links = this.listing.sorted.map((row) => this.link(row));
    this.links = new Map(links.map((link) => [link.row.number, link]));
    for (const link of [...this.rows.children]) if (!this.links.has(link.row.number)) link.remove();
    let following = this.rows.firstChild;
    for (const link of links) {
      if (link === following) following = link.nextSibling;
      else this.rows.insertBefore(link, following);
    }
    if (anchor && anchor.offsetTop !== anchorTop) this.scroller.scrollTop += anchor.offsetTop - anchorTop;
    if (focused?.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
    this.more.hidden = next === null || lacksRows;
    this.newer.hidden = !overrun;
    this.note.hidden = rows.size > 0 || next !== null || latest.indexed < 1;
    fill(this.note, this.isFiltered() ? "No episode matches." : "No episode has finished yet.");
    fill(this.count, latest && this.describe());
  }

  isFiltered() {
    return Object.entries(this.listing.query).some(([name, value]) => name !== "order" && value);
  }

  describe() {
    const { rows, next, progress, latest, query, run } = this.listing;
    const total = counted(latest.total, query.status === "retried" ? "failed attempt" : "episode");
    const found = `${number(rows.size)} found in ${next === null ? "" : `the first ${percent(progress)} of `}`;
    const data = EXPORTED?.[run.number];
    const where = data?.total > data?.rows.length ? " in this file" : "";
    return `${query.text ? found : ""}${total}${where}${readingNote(latest.indexed)}`;
  }

  link(row) {
    const link = this.links.get(row.number) ?? h("a.row");
    if (link.row !== row) fill(link, this.cells(row));
    const href = address.link({ ...fieldsOfEpisode(row), find: this.listing.query.text, compare: null, with: null });
    return Object.assign(link, { row, href });
  }

  cells(row) {
    const attempts = row.retried ? `attempt ${row.attempt}` : row.attempt > 1 && `${row.attempt} attempts`;
    const needle = new Needle(this.listing.query.text);
    const outcome = row.error || row.answer || (row.stripped ? "Its turns were removed by keep_detail." : ABSENT);
    // A hit takes the question's line, unless the row shows it already.
    const above = !row.hit || needle.isIn([row.question, outcome]) ? row.question : row.hit;
    const lines = [
      h("span.muted", needle.mark(above)),
      h(row.status === "failed" ? "span.error" : "span", needle.mark(outcome)),
    ];
    return [
      h("span", h("b", row.id), h("span.muted", attempts)),
      h("span", { title: row.task }, row.task),
      h("span", number(row.step)),
      h("span", statusBadge(row)),
      h("b.reward", number(row.reward)),
      h("span", row.stripped ? ABSENT : number(row.length)),
      h("span.muted", duration(row.seconds)),
      h("span.preview", lines),
    ];
  }

  moveFocus(by) {
    const links = [...this.rows.children];
    const at = links.indexOf(document.activeElement);
    (at < 0 ? links[firstInSight(this.scroller, links, 60)] : links[at + by])?.focus();
  }

  /** The list is shown again, after `episode` was. */
  returnTo(episode) {
    this.scroller.scrollTop = this.leftAt;
    this.links.get(episode?.number)?.focus();
  }

  /** The row that is `by` places after an episode's. */
  async neighbour(episode, by) {
    await this.fetch();
    const place = () => this.listing.sorted.findIndex((row) => row.number === episode.number);
    if (place() < 0) return null;
    if (place() + by >= this.listing.rows.size) await this.showMore();
    return this.listing.sorted[place() + by];
  }
}
