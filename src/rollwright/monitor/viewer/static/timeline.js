"use strict";
// Episodes against the learner's steps and the weight updates. The server sends one window of time.
// Its address has `step`, `episode`, or `from` and `to` in seconds. With none of them it follows the latest episodes.

const SLOWEST_ROWS = 6;
const SLOWEST_ROW_PIXELS = 22;
const MIN_WINDOW_SECONDS = 0.005;

EXPORTED_ANSWERS.timeline = ({ timeline }, { start, end, step, episode }) => {
  let window = step == null ? timeline.latest : timeline.steps[step];
  if (episode) {
    const found = timeline.episodes.find((attempts) => attempts[0].id === episode);
    window = found && [timedEpisode(found).start, timedEpisode(found).end];
  }
  if (start != null && timeline.latest) window = [start, end];
  if (!window) return { window: null };
  const overlaps = (timed) => timed.start <= window[1] && timed.end >= window[0];
  const episodes = timeline.episodes.filter((attempts) => overlaps(timedEpisode(attempts)));
  return { ...timeline, window, episodes, total: episodes.length };
};

class Timeline {
  asked = 0;
  step = h("input", { type: "number", min: 0, placeholder: "Step", ariaLabel: "Step" });
  note = h("span.muted.grow", { id: "window" });
  keys = h("div.bar");
  empty = h("div.empty", "Reading the episodes…");
  learner = h("div.timeline-learner");
  slowestNames = h("div.timeline-names");
  slowest = new TimelineBars();
  all = new TimelineBars();
  axis = h("div.timeline-axis");
  origin = h("div.muted.timeline-origin");

  constructor(runs, app) {
    this.app = app;
    const show = (fields) => address.open(address.linkTo("timeline", fields));
    this.step.onchange = () => show({ step: this.step.value });
    this.whole = h("button", { disabled: true, onclick: () => show(this.rangeFields([-this.data.length / 100, this.data.length * 1.01])) }, "Whole run");
    this.slowest.canvas.className = "timeline-slowest";
    this.all.canvas.className = "timeline-all";
    this.chart = h("div.timeline", { hidden: true },
      h("hr"), h("h3.muted", "Learner"), this.learner,
      h("hr"), h("h3.muted.whole-row", "Slowest"), this.slowestNames, this.slowest.canvas,
      h("hr"), h("h3.muted", "All episodes"), this.all.canvas,
      h("div"), this.axis, h("div"), this.origin);
    this.element = h("section",
      h("div.bar", app.runPicker(), h("button", { onclick: () => show({}) }, "Latest"), this.whole, this.step, this.note,
        h("span.muted", "Scroll to zoom, drag to move, click an episode to read it.")),
      h("div.card", this.keys, this.empty, this.chart));
    this.listen(this.learner, (event) => this.hoverMark(event));
    for (const bars of [this.slowest, this.all]) {
      this.listen(bars.canvas, (event) => this.hoverAttempt(event, bars), (event) => this.open(bars.attemptAt(event)));
    }
    addEventListener("resize", () => this.draw());
  }

  async refresh() {
    this.run = this.app.run;
    if (this.shownStep !== address.get("step")) this.step.value = this.shownStep = address.get("step");
    await this.app.whileReading(this, () => this.load());
  }

  async load() {
    if (this.pressed || this.moving) return; // An answer would pull the view back.
    const asked = ++this.asked;
    const reading = readingNote(this.run.index.progress);
    const [start, end] = address.getRange() ?? [];
    const step = address.getNumber("step");
    const isStep = !address.get("step") || Number.isSafeInteger(step);
    const data = isStep ? await ask(this.run, "timeline", { start, end, step, episode: address.get("episode") }) : { window: null };
    if (asked !== this.asked) return;
    this.empty.hidden = Boolean(data.window);
    this.chart.hidden = this.keys.hidden = this.whole.disabled = !data.window;
    if (!data.window) {
      fill(this.empty, reading ? `Not found so far${reading}` : this.whyEmpty());
      return fill(this.note);
    }
    this.data = data;
    this.episodes = data.episodes.map(timedEpisode);
    const seconds = data.window[1] - data.window[0];
    const margin = start === undefined ? seconds / 60 + MIN_WINDOW_SECONDS : 0;
    this.range = [data.window[0] - margin, data.window[1] + margin];
    fill(this.note, `${counted(data.total, "episode")} in ${duration(seconds)}`, this.sampleNote(), reading);
    fill(this.origin, `Time since the first episode began, on ${moment(data.origin)}`);
    this.draw();
  }

  sampleNote() {
    const file = EXPORTED?.[this.run.number];
    if (file && file.held < file.total) return " · only those that this file holds";
    const drawn = this.episodes.length;
    return drawn < this.data.total && ` · showing a sample of ${number(drawn)} that favours slow and failed ones`;
  }

  whyEmpty() {
    const [step, episode, { lastStep, steps, evaluations }] = [address.get("step"), address.get("episode"), this.run];
    if (episode) return `This ${EXPORTED ? "file" : "run"} has no times of an episode ${episode}.`;
    if (!step) return "No episode has finished yet.";
    if ([...steps, ...evaluations].some((row) => row.step === Number(step))) return `Step ${step} has no episodes with times.`;
    return `There is no step ${step}. ${lastStep ? `The run has ${stepRange(steps[0].step, lastStep)}.` : "No step has ended yet."}`;
  }

  draw() {
    if (!this.range || !this.learner.clientWidth) return;
    const x = (this.x = new AxisScale(this.range, [0, this.learner.clientWidth]));
    const chosen = address.get("episode");
    const inside = this.episodes.filter(({ start, end }) => start <= x.high && end >= x.low);
    const slowest = inside.toSorted((a, b) => (b.id === chosen) - (a.id === chosen) || b.seconds - a.seconds).slice(0, SLOWEST_ROWS);
    const marks = this.data.marks.filter(({ at, busy }) => at >= x.low && (busy[0]?.[0] ?? at) <= x.high);
    const stepEnds = marks.filter(({ kind }) => kind === "step").map(({ at }) => at);
    const lines = stepEnds.length < x.to / 20 ? stepEnds : [];
    fill(this.learner, learnerDrawing(marks, x));
    fill(this.axis, timeAxis(x));
    refill(this.slowestNames, slowest.map((episode) => this.nameOf(episode)));
    this.slowest.draw(slowest.map((episode) => [episode]), x, { height: SLOWEST_ROW_PIXELS * slowest.length, chosen, lines });
    const lanes = packLanes(inside);
    const room = Math.max(innerHeight - (this.all.canvas.getBoundingClientRect().top + scrollY) - 84, 260);
    const height = Math.min(room, MAX_LANE_PIXELS * Math.max(lanes.length, 1));
    this.all.draw(lanes, x, { height, marked: new Set(slowest.map(({ id }) => id)), chosen, lines });
    this.explain(inside.flatMap(({ attempts }) => attempts));
  }

  nameOf({ id, attempts, seconds }) {
    return h("a", { href: this.linkOf(attempts.at(-1)) }, h("b", id), " ",
      h("span.muted", attempts.length > 1 && `${number(attempts.length)} attempts, `, duration(seconds)));
  }

  explain(attempts) {
    const seconds = PHASES.map((phase) => sum(attempts.map((attempt) => this.secondsIn(attempt, phase))));
    const key = (...children) => h("span.key", children);
    refill(this.keys,
      PHASES.map((phase, place) => key(dot(phase), phase, h("span.muted", ` ${percent(seconds[place] / sum(seconds))}`))),
      key(dot("bad"), "failed"), h("span.grow"), key(dot("learning"), "learner busy"),
      ["| step ends", "▾ weight update", "○ evaluation ends"].map((text) => key(text)));
  }

  secondsIn({ spans }, phase) {
    return sum(spans.map(([of, start, end]) => (of === phase ? end - start : 0)));
  }

  /** Makes an element zoom and move the window. */
  listen(element, hover, click) {
    element.onpointerleave = hideTip;
    element.onpointerdown = (event) => {
      if (event.button !== 0) return;
      this.pressed = { at: event.clientX, range: this.range, dragged: false };
      element.setPointerCapture(event.pointerId);
    };
    element.onpointermove = (event) => {
      const { pressed } = this;
      if (pressed && Math.abs(event.clientX - pressed.at) >= REACH_PIXELS) pressed.dragged = true;
      if (!pressed?.dragged) return this.x && hover(event);
      const shift = ((pressed.at - event.clientX) / this.x.to) * (pressed.range[1] - pressed.range[0]);
      this.moveTo(pressed.range.map((time) => time + shift));
    };
    element.onpointerup = element.onpointercancel = (event) => {
      const { pressed } = this;
      this.pressed = null;
      if (pressed?.dragged) this.moveTo(this.range);
      else if (pressed && event.type === "pointerup") click?.(event);
    };
    element.onwheel = (event) => {
      event.preventDefault();
      const centre = this.x.value(event.clientX - element.getBoundingClientRect().left);
      const seconds = this.range[1] - this.range[0];
      const wanted = Math.min(Math.max(seconds * Math.exp(event.deltaY / 500), MIN_WINDOW_SECONDS), 2 * this.data.length + 1);
      this.moveTo(this.range.map((time) => centre + ((time - centre) * wanted) / seconds));
    };
  }

  /** Draws at once what the page has, and asks for the rest when the hand is still. */
  moveTo(range) {
    this.range = range;
    this.asked++;
    hideTip();
    cancelAnimationFrame(this.frame);
    this.frame = requestAnimationFrame(() => this.draw());
    clearTimeout(this.moving);
    this.moving = setTimeout(() => {
      this.moving = null;
      if (this.pressed || address.tab !== "timeline") return;
      const fields = { ...this.rangeFields(range), step: null };
      // Back leads to the view before the zooming began.
      if (address.getRange()) address.amend(fields);
      else address.go(fields);
    }, 200);
  }

  rangeFields([from, to]) {
    return { from: Number(from.toFixed(4)), to: Number(to.toFixed(4)) };
  }

  linkOf({ id, retried, attempt }) {
    return address.linkTo("episodes", { episode: id, attempt: retried ? attempt : null });
  }

  open(attempt) {
    if (attempt) address.open(this.linkOf(attempt));
  }

  hoverAttempt(event, bars) {
    const found = bars.attemptAt(event);
    bars.canvas.style.cursor = found ? "pointer" : "grab";
    if (!found) return hideTip();
    const use = found.split === "eval" ? "evaluates step" : found.trained ? "trained in step" : "left out of step";
    const lines = [
      (found.retried || found.attempt > 1) && ["attempt", number(found.attempt)],
      ["status", found.retried ? "failed, and retried" : found.status],
      !found.retried && ["score", number(found.reward)],
      found.step !== null && [use, number(found.step)],
      ["took", duration(found.end - found.start)],
      ...PHASES.map((phase) => [[dot(phase), phase], duration(this.secondsIn(found, phase))]),
    ];
    showTip(event, `${found.id} · ${found.task}`, lines.filter(Boolean));
  }

  hoverMark(event) {
    const pixel = event.clientX - this.learner.getBoundingClientRect().left;
    const time = this.x.value(pixel);
    const isNear = ({ at, busy }) => Math.abs(this.x.pixel(at) - pixel) < REACH_PIXELS || busy.some(([start, end]) => start <= time && time <= end);
    const names = { step: "step", serving: "samplers have version", evaluation: "evaluation of step" };
    const line = ({ kind, number: which, busy }) =>
      [`${names[kind]} ${number(which)}`, busy.length > 0 && `busy ${duration(sum(busy.map(([start, end]) => end - start)))}`];
    const near = this.data.marks.filter(isNear);
    if (near.length) showTip(event, `At ${duration(Math.max(time, 0))}`, near.slice(0, 6).map(line));
    else hideTip();
  }
}
