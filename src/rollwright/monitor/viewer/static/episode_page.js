"use strict";
// One episode at full width, or beside others. Its score and the controls stay above what scrolls.

const EPISODE_KEYS = [
  ["j k", "next and previous turn"],
  ["h l", "episodes of the group"],
  ["n p", "episodes of the list"],
  ["e c", "expand and collapse all"],
  ["t /", "tokens, and find"],
  ["Esc", "back to the list"],
];

class EpisodePage {
  /** The transcripts in sight, by `keyOf`. */
  transcripts = new Map();
  /** What was asked of the server for them, likewise. */
  fetched = new Map();
  asked = 0;
  title = h("div.episode-title");
  chips = h("div.chips");
  views = h("div.bar");
  neighbours = h("div.episode-neighbours", this.chips, this.views);
  tokenChoice = h("span.bar");
  hits = h("span.muted", { id: "hits" });
  body = h("div.episode-body");
  keys = {
    j: () => this.chooseTurn((this.turn ?? 0) + 1),
    k: () => this.chooseTurn((this.turn ?? 0) - 1),
    h: () => this.stepInGroup(-1),
    l: () => this.stepInGroup(1),
    n: () => this.stepInList(1),
    p: () => this.stepInList(-1),
    e: () => this.setAllFolds(true),
    c: () => this.setAllFolds(false),
    t: () => address.amend({ tokens: address.get("tokens") ? null : "logprob" }),
    "/": () => this.find.select(),
    Escape: () => address.open(this.listLink()),
  };

  constructor(app, list) {
    Object.assign(this, { app, list });
    const typing = () => {
      clearTimeout(this.typingTimer);
      this.typingTimer = setTimeout(
        () => this.isShown() && address.amend({ find: this.find.value }),
        TYPING_MILLISECONDS,
      );
    };
    const entering = (event) => event.key === "Enter" && this.stepInHits(event.shiftKey ? -1 : 1);
    this.find = h("input", {
      type: "search",
      ariaLabel: "Find",
      placeholder: "Find in this episode",
      oninput: typing,
      onkeydown: entering,
    });
    const button = (label, onclick) => h("button", { onclick }, label);
    this.tools = h(
      "div.bar.episode-tools",
      this.tokenChoice,
      h("span.grow"),
      this.hits,
      this.find,
      button("Expand all", this.keys.e),
      button("Collapse all", this.keys.c),
    );
    this.element = h(
      "div.card.episode-page",
      h("div.episode-head", this.title, this.neighbours, this.tools),
      this.body,
    );
  }

  isShown() {
    return address.tab === "episodes" && address.get("episode") !== "";
  }

  keyOf({ id, attempt, start }) {
    return JSON.stringify([this.app.run.number, id, attempt, start]);
  }

  listLink() {
    return address.link({ episode: null, attempt: null, turn: null, compare: null, with: null, find: null });
  }

  /** The journal has been read further. */
  follow() {
    return this.show();
  }

  /** Fetches what the address asks for and is not here yet, and changes only what differs. */
  async show() {
    const asked = ++this.asked;
    const run = this.app.run;
    const id = address.get("episode");
    const reading = readingNote(run.index.progress);
    const members = await ask(run, "group", { id });
    if (asked !== this.asked || !this.isShown()) return;
    const attempts = members.filter((row) => row.id === id);
    const row = attempts.findLast((each) => ["", `${each.attempt}`].includes(address.get("attempt")));
    if (!row) return this.showAbsent(id, reading);
    const compare =
      ["group", row.split === "eval" && "evaluations"].find((kind) => kind === address.get("compare")) ?? "";
    const evaluations = compare === "evaluations" && splitByExample(await ask(run, "evaluations", { id }), row);
    const group = latestAttempts(members);
    const columns = compare ? this.chooseColumns(row, evaluations ? evaluations.same : group, compare) : [row];
    const [episode, ...others] = await Promise.all([row, ...columns].map((each) => this.fetch(run, each)));
    if (asked !== this.asked || !this.isShown()) return;
    if (!episode) return this.showAbsent(id, reading);
    Object.assign(this, { run, episode, attempts, group, evaluations, compare });
    this.drawBody(run, others.filter(Boolean));
    this.drawHead();
    this.scrollAsAsked();
  }

  chooseColumns(row, candidates, compare) {
    const ids = address.get("with").split(",");
    let columns = candidates.filter((each) => ids.includes(each.id));
    if (!columns.length)
      columns = compare === "group" ? groupColumns(candidates, row) : evaluationColumns(candidates, row);
    return columns.length ? columns.map((each) => (each.id === row.id ? row : each)) : [row];
  }

  /** Each episode is fetched once while it is in sight, and again only if its score has changed. */
  async fetch(run, row) {
    const key = this.keyOf(row);
    const wanted = { id: row.id, attempt: row.attempt };
    const held = this.fetched.get(key) ?? {};
    this.fetched.set(key, held);
    const forget = (error) => {
      this.fetched.delete(key);
      throw error;
    };
    if (held.changed !== row.changed)
      Object.assign(held, { changed: row.changed, episode: ask(run, "episode", wanted).catch(forget) });
    if (this.colouringName()) held.tokens ??= ask(run, "tokens", wanted).catch(forget);
    const [{ episode }, tokens] = await Promise.all([held.episode, held.tokens]);
    return episode && { ...episode, tokens: tokens?.tokens };
  }

  colouringName() {
    return Object.hasOwn(COLOURINGS, address.get("tokens")) ? address.get("tokens") : "";
  }

  showAbsent(id, reading) {
    const name = address.get("attempt") ? `attempt ${address.get("attempt")} of ${id}` : id;
    const text = reading ? `Looking for ${name}${reading}` : `This ${EXPORTED ? "file" : "run"} does not hold ${name}.`;
    Object.assign(this, { episode: null, layout: null, transcripts: new Map(), outline: null });
    redraw(this.title, this.backLink());
    this.neighbours.hidden = this.tools.hidden = true;
    fill(this.body, h("div.empty", text));
  }

  // The body

  drawBody(run, episodes) {
    const keys = episodes.map((episode) => this.keyOf(episode));
    const kept = [...keys, this.keyOf(this.episode)];
    for (const key of this.fetched.keys()) if (!kept.includes(key)) this.fetched.delete(key);
    const transcriptOf = (episode, at) =>
      this.transcripts.get(keys[at]) ?? new Transcript(run, episode, (...where) => this.cameTo(...where));
    const transcripts = episodes.map(transcriptOf);
    this.transcripts = new Map(transcripts.map((transcript, at) => [keys[at], transcript]));
    transcripts.forEach((transcript, at) => {
      const latest = episodes[at];
      transcript.episode.tokens ??= latest.tokens;
      if (transcript.facts && transcript.episode.changed !== latest.changed) transcript.update(latest);
    });

    const shown = transcripts.map((transcript) => transcript.episode);
    const name = this.colouringName();
    this.colouring = name && COLOURINGS[name].fit(shown);
    this.needle = new Needle(address.get("find"));
    const layout = JSON.stringify([this.compare, keys]);
    const look = JSON.stringify([
      layout,
      name,
      this.needle.text,
      name === "advantage" && shown.map((episode) => episode.trained),
    ]);
    const isNew = layout !== this.layout;
    const places = transcripts.map((transcript) => transcript.place());
    if (isNew) this.arrange(transcripts);
    if (isNew || look !== this.look) {
      const omitted = this.compare ? sharedOpening(shown) : 0;
      transcripts.forEach((transcript, at) => {
        transcript.draw({ needle: this.needle, colouring: this.colouring, compared: this.compare !== "", omitted });
        if (isNew) transcript.returnTo(places[at]);
      });
      if (this.compare) fill(this.opening, transcripts.find((transcript) => transcript.sections.length)?.opening());
      for (const transcript of transcripts) transcript.point(this.turn);
    }
    Object.assign(this, { layout, look });
    if (this.compare) this.drawColumnHeads(transcripts);
    if (isNew)
      this.body.querySelector(".column[aria-current]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  arrange(transcripts) {
    Object.assign(this, { turn: null, foundText: null, outline: null });
    if (this.compare) {
      this.opening = h("div.shared-opening");
      this.heads = transcripts.map(() => h("div.column-head"));
      const columns = transcripts.map((transcript, at) => h("div.column", this.heads[at], transcript.element));
      return fill(this.body, h("div.comparison", this.opening, h("div.columns", columns)));
    }
    const [{ episode, element }] = transcripts;
    this.outline = new TurnOutline(episode.turns, (index) => this.chooseTurn(index));
    const help = EPISODE_KEYS.map(([keys, meaning]) =>
      h(
        "div",
        h(
          "span",
          keys.split(" ").map((key) => h("kbd", key)),
        ),
        meaning,
      ),
    );
    fill(this.body, h("aside", this.outline.element, h("details.key-help", h("summary", "Keys"), help)), element);
    this.outline.point(0);
    // So that the keys that scroll act on it.
    if (!this.element.contains(document.activeElement)) element.focus({ preventScroll: true });
  }

  drawColumnHeads(transcripts) {
    transcripts.forEach(({ episode }, at) => {
      redraw(
        this.heads[at],
        columnHead(episode, address.link({ ...fieldsOfEpisode(episode), compare: null, with: null })),
      );
      this.heads[at].parentNode.ariaCurrent = episode.id === this.episode.id ? "true" : null;
    });
  }

  // The head

  backLink() {
    return h("a.back", { key: "back", href: this.listLink() }, "← List");
  }

  drawHead() {
    this.neighbours.hidden = this.tools.hidden = false;
    redraw(
      this.title,
      this.backLink(),
      episodeTitle(this.episode, useOf(this.episode, this.group, this.run), this.needle),
    );
    this.drawNeighbours();
    const options = [["", "Text"], ...Object.entries(COLOURINGS).map(([name, { label }]) => [name, label])];
    const hasColours = [...this.transcripts.values()].some(({ episode }) =>
      episode.tokens?.some((tokens) => tokens.logprobs.length),
    );
    const choice = choiceOf(options, this.colouringName(), (tokens) => address.amend({ tokens }));
    redraw(this.tokenChoice, choice, this.colouring && hasColours && colourScale(this.colouring));
    if (document.activeElement !== this.find) this.find.value = this.needle.text;
  }

  drawNeighbours() {
    const { episode, attempts, group, evaluations, compare } = this;
    const columns = this.idsInSight();
    const chip = (row, label) =>
      rewardChip(row, label, columns.includes(row.id), () => (this.compare ? this.toggleColumn(row) : this.open(row)));
    const size = EXPORTED?.[this.app.run.number].group_sizes[episode.group];
    const ofGroup = [
      h("span.muted", `Group ${episode.group}`),
      group.map((row) => chip(row, `${placeInGroup(row)}`)),
      size > group.length &&
        h(
          "span.muted",
          `${number(group.length)} of its ${number(size)} episodes ${group.length > 1 ? "are" : "is"} in this file`,
        ),
    ];
    const attemptChip = (row) =>
      rewardChip(row, `${row.attempt}`, row.attempt === episode.attempt, () => this.open(row));
    const views = [
      ["", "Episode"],
      ["group", "Compare group"],
      ...(episode.split === "eval" ? [["evaluations", "Across evaluations"]] : []),
    ];
    const step = (key, title, by) =>
      h("button", { key, title, ariaLabel: title, onclick: () => this.stepInList(by) }, key);
    redraw(this.chips, evaluations ? evaluationScores(evaluations, chip) : ofGroup);
    redraw(
      this.views,
      !compare &&
        (attempts.length > 1 || episode.retried) &&
        h("span.bar.attempts", h("span.muted", "Attempt"), attempts.map(attemptChip)),
      choiceOf(views, compare, (kind) => address.go({ compare: kind, with: null })),
      step("↑", "Previous in the list", -1),
      step("↓", "Next in the list", 1),
    );
  }

  // Moving about

  open(row) {
    if (row) address.go({ ...fieldsOfEpisode(row), with: null });
  }

  idsInSight() {
    return [...this.transcripts.values()].map((transcript) => transcript.episode.id);
  }

  toggleColumn({ id }) {
    const columns = this.idsInSight();
    const ids = columns.includes(id) ? columns.filter((each) => each !== id) : [...columns, id];
    if (ids.length) address.amend({ with: ids.join(",") });
  }

  stepInGroup(by) {
    if (this.episode) this.open(this.group[this.group.findIndex((row) => row.id === this.episode.id) + by]);
  }

  async stepInList(by) {
    const episode = this.episode;
    const row = episode && (await this.list.neighbour(episode, by));
    if (this.isShown() && this.episode.number === episode.number) this.open(row);
  }

  setAllFolds(open) {
    for (const fold of this.opening?.querySelectorAll("details") ?? []) fold.setOpen(open);
    for (const transcript of this.transcripts.values()) transcript.setAllFolds(open);
  }

  /** A turn in the address comes before the first hit, unless the text to find is what has just changed. */
  scrollAsAsked() {
    const turn = /^\d+$/.test(address.get("turn")) ? Number(address.get("turn")) - 1 : null;
    const isNew = this.foundText === null;
    if (turn !== null && (isNew || address.get("turn") !== this.addressedTurn)) this.goTo(turn);
    if (this.needle.text !== this.foundText) {
      this.hit = null;
      if (this.needle.text && (turn === null || !isNew)) this.stepInHits(1);
      else this.describeHits();
    }
    this.foundText = this.needle.text;
    this.addressedTurn = address.get("turn");
  }

  goTo(index) {
    const transcripts = [...this.transcripts.values()];
    const last = Math.max(...transcripts.map((transcript) => transcript.sections.length)) - 1;
    this.turn = Math.max(Math.min(index, last), 0);
    for (const transcript of transcripts) transcript.goTo(this.turn);
    this.outline?.point(this.turn);
  }

  chooseTurn(index) {
    if (!this.episode) return;
    this.goTo(index);
    this.cameTo(this.turn, true);
  }

  /** Browsers limit how often the address may change, so it follows a scroll only once that has paused. */
  cameTo(index, atOnce = false) {
    this.turn = index;
    this.outline?.point(index);
    const [layout, episode] = [this.layout, address.get("episode")];
    const remember = () => {
      if (!this.isShown() || layout !== this.layout || episode !== address.get("episode")) return;
      address.remember({ turn: index + 1 });
      this.addressedTurn = address.get("turn");
    };
    clearTimeout(this.scrollTimer);
    if (atOnce) remember();
    else this.scrollTimer = setTimeout(remember, 300);
  }

  marks() {
    return [...this.element.querySelectorAll("mark")].filter(
      (mark) => !mark.closest("details:not([open]) > .fold-body"),
    );
  }

  describeHits() {
    const marks = this.marks();
    const at = marks.indexOf(this.hit);
    fill(
      this.hits,
      this.needle.text && (at < 0 ? counted(marks.length, "hit") : `Hit ${number(at + 1)} of ${number(marks.length)}`),
    );
  }

  stepInHits(by) {
    const marks = this.marks();
    const at = marks.indexOf(this.hit);
    this.hit?.classList.remove("current");
    this.hit = marks.at(at < 0 ? Math.min(by, 0) : (at + by) % marks.length);
    this.hit?.classList.add("current");
    this.describeHits();
    const transcript = [...this.transcripts.values()].find(({ element }) => element.contains(this.hit ?? null));
    if (!transcript) return this.hit?.scrollIntoView({ block: "nearest" });
    transcript.scrollTo(this.hit, transcript.element.clientHeight / 3);
    if (this.compare) transcript.element.scrollIntoView({ block: "nearest", inline: "nearest" });
    const index = transcript.sections.indexOf(this.hit.closest(".turn"));
    transcript.point(index);
    if (index >= 0) this.outline?.point((this.turn = index));
  }
}
