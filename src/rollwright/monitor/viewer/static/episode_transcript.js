"use strict";
// An episode's messages and replies, read like a chat. What a fold holds is built when it is first opened.

/** A message within both of these needs no fold. */
const SHORT_LINES = 6;
const SHORT_LETTERS = 600;
const SHORT_CALL_LETTERS = 100;
const SHORT_TRACEBACK_LINES = 12;
/** What a group's reward or a step may change after an episode has ended. */
const LATE_FIELDS = ["status", "reward", "rewards", "reason", "error", "logged", "output", "step", "trained", "changed"];

function isShortText(text) {
  return text.length <= SHORT_LETTERS && countLines(text) <= SHORT_LINES;
}

class Transcript {
  /** The folds that the reader has opened or closed, by key. They outlast `draw`. */
  chosenFolds = new Map();
  sections = [];

  /** `onTurn` is told the index of the turn that the reader has come to. */
  constructor(run, episode, onTurn) {
    Object.assign(this, { run, episode, onTurn });
    this.element = h("div.transcript", {
      tabIndex: 0,
      role: "log",
      ariaLive: "off",
      ariaLabel: `Episode ${episode.id}`,
    });
    this.element.onscroll = () => this.onScroll();
    // Tokens take a span each, and an episode may have 100,000.
    this.painter = new IntersectionObserver((changes) => this.paint(changes), {
      root: this.element,
      rootMargin: "100%",
    });
  }

  /** With a `colouring`, replies are shown as tokens. In a comparison, the example and `omitted` messages are elsewhere. */
  draw({ needle, colouring, compared, omitted }) {
    const place = this.place();
    if (needle.text !== this.needle?.text) this.forgetClosedFolds();
    Object.assign(this, {
      needle,
      colouring: this.episode.tokens?.length ? colouring : null,
      compared,
      omitted,
      facts: [],
    });
    this.painter.disconnect();
    this.failure = h("div");
    this.sections = this.episode.turns.map((turn, index) => this.turn(turn, index));
    fill(this.element, this.failure, this.notices(colouring), this.details(), this.sections);
    this.update(this.episode);
    this.returnTo(place);
  }

  forgetClosedFolds() {
    for (const [key, open] of this.chosenFolds) if (!open) this.chosenFolds.delete(key);
  }

  /** The turns never change. A later score, reason or advantage is put in without moving anything. */
  update(latest) {
    for (const name of LATE_FIELDS) this.episode[name] = latest[name];
    latest.turns.forEach((turn, index) => (this.episode.turns[index].advantage = turn.advantage));
    this.episode.turns.forEach((turn, index) => refill(this.facts[index], this.factsOf(turn)));
    refill(this.failure, this.episode.reason && this.reason());
    refill(this.logged, this.fieldsFold("logged", "Logged", this.episode.logged));
    refill(this.output, this.episode.output && this.outputFold());
  }

  // Moving about

  place() {
    if (!this.element.scrollTop || !this.sections.length) return null;
    const index = firstInSight(this.element, this.sections, 2);
    const [top, section] = [this.element.getBoundingClientRect().top, this.sections[index].getBoundingClientRect()];
    return { index, share: (top - section.top) / section.height };
  }

  returnTo(place) {
    if (!place || (place.index === 0 && place.share < 0)) return;
    const section = this.sections[place.index];
    this.scrollTo(section);
    this.element.scrollTop += place.share * section.offsetHeight;
    this.arrivedAt = this.element.scrollTop;
  }

  /** Not `scrollIntoView`, which would also move the page and the other columns. */
  scrollTo(element, below = 0) {
    // A turn that is out of sight has only an estimated height, unless it is laid out now.
    const section = element.closest(".turn");
    const at = this.sections.indexOf(section);
    for (const near of this.sections.slice(Math.max(at - 2, 0), at + 3)) near.classList.add("laid-out");
    this.element.scrollTop += element.getBoundingClientRect().top - this.element.getBoundingClientRect().top - below;
    this.arrivedAt = this.element.scrollTop;
    this.arrivedIn = section;
  }

  goTo(index) {
    const at = Math.min(index, this.sections.length - 1);
    this.point(at);
    if (at > 0) this.scrollTo(this.sections[at]);
    else if (at === 0) this.scrollTo(this.sections[0], this.element.clientHeight / 2);
  }

  point(index) {
    this.element.querySelector(".turn[aria-current]")?.removeAttribute("aria-current");
    if (this.sections[index]) this.sections[index].ariaCurrent = "true";
  }

  onScroll() {
    if (!this.sections.length || !this.element.clientHeight || this.element.scrollTop === this.arrivedAt) return;
    // The last turns cannot reach the top. The one that was asked for stays the current one while it is in sight.
    const { top, bottom } = this.element.getBoundingClientRect();
    const asked = this.arrivedIn?.getBoundingClientRect();
    if (asked && asked.top >= top - 1 && asked.top < bottom) return;
    this.arrivedIn = null;
    const index = firstInSight(this.element, this.sections, 24);
    this.point(index);
    this.onTurn(index);
  }

  setAllFolds(open) {
    const place = this.place();
    for (const section of this.sections) section.classList.remove("laid-out");
    for (const fold of this.element.querySelectorAll("details")) if (!open || !fold.fetches) fold.setOpen(open);
    this.returnTo(place);
  }

  // Parts

  /** `texts` are what a search would find in it, and `build` gives its content. */
  fold({ key, title, hint, texts = [], open = false }, build) {
    const body = h("div.fold-body");
    const summary = h("summary", h("span.fold-title", title), h("span.fold-hint", hint));
    const fold = h("details.fold", summary, body);
    const show = (opened) => {
      if (opened && !body.firstChild) fill(body, build());
      fold.open = opened;
    };
    fold.setOpen = (opened) => {
      this.chosenFolds.set(key, opened);
      show(opened);
    };
    summary.onclick = (event) => {
      event.preventDefault();
      const top = summary.getBoundingClientRect().top;
      fold.setOpen(!fold.open);
      // The title of a long fold follows the reader down, and must still be there when it closes.
      this.element.scrollTop += summary.getBoundingClientRect().top - top;
    };
    show(this.chosenFolds.get(key) ?? (open || this.needle.isIn(texts)));
    return fold;
  }

  text(text, kind = "pre") {
    return h(kind, this.needle.mark(text));
  }

  /** The model's own words, letter for letter. Only what it has fenced as code is set apart. */
  prose(text) {
    const pieces = text.split(/(^```[^]*?^```$\n?)/m);
    return h(
      "div.prose",
      pieces.map((piece, at) => (at % 2 ? this.text(piece) : this.needle.mark(piece))),
    );
  }

  fields(fields) {
    const field = ([name, value]) => {
      const spansBoth = this.needle.isIn(textsOfFields([[name, value]])) && !this.needle.isIn([name, value]);
      return [h("dt", spansBoth ? h("mark", name) : this.needle.mark(name)), h("dd", this.text(value))];
    };
    return h("dl.fields", fields.map(field));
  }

  fieldsFold(key, title, fields, images = []) {
    if (!fields.length) return null;
    const hint = fields
      .slice(0, 12)
      .map(([name, value]) => (value.includes("\n") ? name : `${name}: ${excerpt(value)}`));
    const build = () => [images.map((digest) => thumbnail(this.run, { digest })), this.fields(fields)];
    return this.fold({ key, title, hint: hint.join(" · "), texts: textsOfFields(fields) }, build);
  }

  reason() {
    const { status, error, reason } = this.episode;
    const rest =
      reason.startsWith(error) && /^\s|^$/.test(reason.slice(error.length))
        ? reason.slice(error.length).trim()
        : reason;
    const about = {
      key: "reason",
      title: "Details",
      hint: sizeOfText(rest),
      texts: [rest],
      open: countLines(rest) <= SHORT_TRACEBACK_LINES,
    };
    const more = rest && this.fold(about, () => this.text(rest));
    return h(status === "failed" ? "div.reason.failed" : "div.reason", this.text(error, "p"), more);
  }

  notices(colouring) {
    const { stripped, turns, tokens } = this.episode;
    // An episode that is open keeps its text, but its tokens may be gone by the time that they are asked for.
    if (stripped || (colouring && tokens?.length < turns.length)) {
      return h("p.notice", "Its turns, example, notes and output were removed to save space, as keep_detail asks.");
    }
    if (!turns.length) return h("p.notice", "The model gave no reply in this episode.");
    const advice =
      "The tokenizer was not found, so replies are plain text. Copy the model's tokenizer.json into the run folder to see tokens.";
    return colouring && !tokens && h("p.notice", advice);
  }

  example() {
    return this.fieldsFold("example", "Example", this.episode.example, this.episode.example_images);
  }

  outputFold() {
    const { output } = this.episode;
    const hint = `${sizeOfText(output)} · ${firstAndLastLine(output)}`;
    return this.fold({ key: "output", title: "Output", hint, texts: [output] }, () => this.text(output));
  }

  details() {
    this.logged = h("div");
    this.output = h("div");
    return h(
      "div.episode-details",
      !this.compared && this.example(),
      this.fieldsFold("notes", "Notes", this.episode.notes),
      this.logged,
      this.output,
    );
  }

  /** What a comparison shows once: the example, and the first `omitted` messages, all but the last in a fold. */
  opening() {
    const added = this.episode.turns[0].new.slice(0, this.omitted);
    const messages = added.map((each, at) => this.message(each, 0, at));
    const earlier = added.slice(0, -1).map((each) => this.episode.messages[each.message]);
    const about = {
      key: "opening",
      title: "Earlier in the prompt",
      hint: counted(earlier.length, "message"),
      texts: earlier.flatMap(textsOfMessage),
    };
    const folded = earlier.length > 1 && this.fold(about, () => messages.slice(0, -1));
    return [h("div.episode-details", this.example(), folded), folded ? messages.at(-1) : messages];
  }

  turn(turn, index) {
    const added = turn.new.map((each, at) => (index > 0 || at >= this.omitted) && this.message(each, index, at));
    return h("div.turn", this.lineage(turn, index), added, this.reply(turn, index));
  }

  turnLink(index) {
    const go = () => {
      this.goTo(index);
      this.onTurn(index, true);
    };
    return h("button.turn-link", { onclick: go }, `turn ${index + 1}`);
  }

  /** How the prompt came about, unless it simply goes on from the turn before. */
  lineage({ follows, source, kept, dropped }, index) {
    if (index === 0) return null;
    const sentences = [];
    if (source === null) sentences.push("A new conversation, with nothing of the earlier ones.");
    if (follows !== null && follows !== index - 1) sentences.push(["Goes on from ", this.turnLink(follows), ". "]);
    if (source !== null && source !== follows) {
      sentences.push([`Has ${counted(kept, "message")} of the prompt of `, this.turnLink(source), "."]);
    }
    const line = ({ turn, message }) => {
      const shown = message === null ? this.episode.turns[turn].reply : this.episode.messages[message];
      return h("li", this.turnLink(turn), h("b", shown.role), h("span", messageInShort(shown)));
    };
    const turns = [...new Set([dropped[0]?.turn + 1, dropped.at(-1)?.turn + 1])];
    const title = `${counted(dropped.length, "message")} dropped from the prompt`;
    const about = {
      key: `dropped ${index}`,
      title,
      hint: `of ${turns.length > 1 ? "turns" : "turn"} ${turns.join(" to ")}`,
    };
    const gone = dropped.length > 0 && this.fold(about, () => h("ul.dropped", dropped.map(line)));
    return (sentences.length > 0 || gone) && h("div.lineage", sentences.length > 0 && h("p", sentences), gone);
  }

  message({ message: id, inserted, repeats }, index, at) {
    const message = this.episode.messages[id];
    const key = `message ${index} ${at}`;
    const text = message.parts.filter((part) => typeof part === "string").join("\n");
    const images = message.parts.filter((part) => typeof part !== "string");
    const part = (each) => (typeof each === "string" ? this.text(each) : thumbnail(this.run, each));
    const name = message.name && this.needle.mark(message.name);
    let content = [name && h("div.sender", name), message.parts.map(part)];
    if (!isShortText(text)) {
      const hint = repeats === null ? firstAndLastLine(text) : `the same as in turn ${repeats + 1}`;
      // The task is what a reader needs first.
      const open = index === 0 && at === this.episode.turns[0].new.length - 1 && text.length < 10 * SHORT_LETTERS;
      const title = [name && h("b", name), sizeOfText(text)];
      content = [this.fold({ key, title, hint, texts: [text], open }, () => this.text(text)), images.map(part)];
    }
    const remark = inserted && h("div.muted", "Put earlier in the prompt, before messages that were kept");
    const body = h("div.bubble", remark, this.reasoning(message, key), content, this.calls(message, key));
    return h(
      message.role === "tool" ? "div.message.result" : "div.message",
      h("div.speaker", h("span", message.role)),
      body,
    );
  }

  reasoning({ reasoning }, key) {
    if (!reasoning) return null;
    const about = { key: `${key} reasoning`, title: "Reasoning", hint: excerpt(reasoning), texts: [reasoning] };
    return this.fold(about, () => h("div.reasoning", this.prose(reasoning)));
  }

  calls({ calls }, key) {
    return calls.map((call, at) => {
      const title = h("b.tool", this.needle.mark(call.name || "unreadable call"));
      const values = call.arguments.flat().join("");
      if (values.length <= SHORT_CALL_LETTERS && !values.includes("\n"))
        return h("div.call", title, this.fields(call.arguments));
      const about = { key: `${key} call ${at}`, title, hint: callInShort(call), texts: textsOfFields(call.arguments) };
      return this.fold(about, () => this.fields(call.arguments));
    });
  }

  reply(turn, index) {
    const { reply, player } = turn;
    const key = `reply ${index}`;
    const said = reply.parts.map((text) => this.prose(text));
    const parsed = [this.reasoning(reply, key), said, this.calls(reply, key)];
    const isEmpty = !reply.reasoning && !reply.parts.length && !reply.calls.length;
    const content = this.colouring ? this.tokens(turn, index) : [parsed, isEmpty && h("div.muted", "An empty reply")];
    this.facts[index] = h("div.facts");
    const body = h("div.bubble", content, this.fieldsFold(`${key} notes`, "Notes", turn.notes), this.facts[index]);
    const speaker = h("span", h("b", `Turn ${index + 1}`), player && this.text(player, "div"));
    return h("div.message.reply", h("div.speaker", speaker), body);
  }

  factsOf({ tokens, context, advantage, reward, train, finish_reason: finish, parent, follows, dropped }) {
    const rewritten = follows !== null && parent !== follows && !dropped.length;
    const why =
      "The agent or the template changed what came before, so the prompt does not go on from the last reply's tokens";
    return [
      rewritten && h("span.badge", { title: why }, "earlier tokens rewritten"),
      finish === "length" && h("span.badge.truncated", "cut off"),
      reward !== null && h("span.badge.info", `reward ${number(reward)}`),
      !train && h("span.badge", "not trained"),
      advantage !== null && h("span", `advantage ${number(advantage)}`),
      h("span", `${counted(tokens, "token")} after a prompt of ${number(context)}`),
    ];
  }

  tokens(turn, index) {
    const view = tokenView(turn, this.episode.tokens[index], this.needle);
    this.painter.observe(view);
    return [!EXPORTED && this.prompt(turn, index), view];
  }

  paint(changes) {
    for (const { target, isIntersecting } of changes) {
      if (!isIntersecting || !this.colouring) continue;
      this.painter.unobserve(target);
      target.paint(this.colouring);
    }
  }

  /** Each turn's is as long as all that came before it, so it is fetched only if it is asked for. */
  prompt(turn, index) {
    const build = () => {
      const text = h("pre", "…");
      const { id, attempt } = this.episode;
      ask(this.run, "prompt", { id, attempt, turn: index }).then(({ prompt }) =>
        fill(text, prompt ?? "It can no longer be read."),
      );
      return text;
    };
    const about = { key: `prompt ${index}`, title: "The whole prompt", hint: "as the template wrote it" };
    return Object.assign(this.fold(about, build), { fetches: true });
  }
}
