"use strict";
// Episodes against the learner's steps and the weight updates. The server sends one window of time.

const PHASES = ["waiting", "sampling", "environment", "reward"];

/** Puts each episode in the first lane that is free when it starts, and returns the number of lanes. */
function packLanes(episodes) {
  const ends = [];
  for (const episode of episodes.sort((a, b) => a.start - b.start)) {
    const free = ends.findIndex((end) => end < episode.start);
    episode.lane = free < 0 ? ends.length : free;
    ends[episode.lane] = episode.end;
  }
  return ends.length;
}

class Timeline {
  /** What is asked of the server. Empty follows the latest episodes. */
  window = {};
  asked = 0;
  episodes = [];
  note = h("span.muted.grow");
  keys = h("div.bar");
  learnerArea = h("div.plot.learner");
  lanesArea = h("div.plot.lanes");
  empty = h("div.empty", { hidden: true }, "No episode has finished yet.");

  constructor(runs, app) {
    this.app = app;
    const go = (window) => ((this.window = window), this.load());
    const step = h("input", { type: "number", min: 0, placeholder: "Step", onchange: () => go({ step: step.value }) });
    const whole = () => this.extent && go({ start: this.extent[0], end: this.extent[1] });
    this.chart = h("div.timeline", h("span.muted", "Learner"), this.learnerArea, h("span.muted", "Episodes"), this.lanesArea);
    this.element = h(
      "section",
      h("div.bar", app.runPicker(), h("button", { onclick: () => go({}) }, "Latest"),
        !EXPORTED && [h("button", { onclick: whole }, "Whole run"), step],
        this.note, h("span.muted", "Scroll to zoom, drag to move, click an episode to read it.")),
      h("div.card", this.keys, this.empty, this.chart),
    );
  }

  async refresh() {
    if (this.run !== this.app.run) [this.run, this.window] = [this.app.run, {}];
    await this.app.whileReading(this, () => this.load());
  }

  async load() {
    const asked = ++this.asked;
    const data = await ask(this.run, "timeline", this.window);
    if (asked !== this.asked) return;
    this.empty.hidden = !(this.chart.hidden = !data.extent);
    if (!data.extent) return fill(this.note, this.run.reading);
    const fresh = !this.lanes;
    if (fresh) this.build();
    this.extent = data.extent;
    // Seconds since the first episode began.
    const since = (time) => time - data.extent[0];
    this.episodes = data.episodes.map((episode) => {
      const spans = episode.spans.map(([phase, start, end]) => [phase, since(start), since(end)]);
      return { ...episode, spans, start: spans[0][1], end: spans.reduce((last, span) => Math.max(last, span[2]), 0) };
    });
    this.marks = data.marks.map((mark) => ({ ...mark, at: since(mark.at), busy: mark.busy.map((pair) => pair.map(since)) }));
    const [start, end] = data.window.map(since);
    const margin = EXPORTED || this.window.start === undefined ? (end - start) / 100 + 0.001 : 0;
    this.setRange(start - margin, end + margin);
    this.draw();
    const sampled = data.total > this.episodes.length ? `An even sample of ${number(this.episodes.length)} of the ` : "";
    fill(this.note, `${sampled}${number(data.total)} episodes in ${duration(end - start)}${this.run.reading}`);
    if (fresh) await Promise.all([this.learner.show(), this.lanes.show()]);
  }

  build() {
    const plot = (area, figure) => {
      const [x_range, y_range] = [0, 1].map(() => new Bokeh.Range1d({ start: 0, end: 1, min_interval: 0.005 }));
      x_range.change.connect(() => this.moved(x_range));
      const made = new Plot(area, {
        drag: new Bokeh.PanTool({ dimensions: "width" }),
        scroll: new Bokeh.WheelZoomTool({ dimensions: "width" }),
        figure: { x_range, y_range, y_axis_type: null, ...figure },
      });
      made.figure.setv({ min_border_left: 10, min_border_right: 10, lod_threshold: null });
      return made;
    };
    const learner = (this.learner = plot(this.learnerArea, { x_axis_type: null }));
    const lanes = (this.lanes = plot(this.lanesArea, {}));
    lanes.figure.xaxes[0].formatter.use_scientific = false;
    lanes.figure.xaxes[0].setv({ axis_label: "seconds since the first episode", axis_label_text_color: themed("muted") });
    lanes.figure.xaxes[0].setv({ axis_label_text_font_size: "11px", axis_label_text_font_style: "normal" });
    const solid = (variable) => ({ fill_color: themed(variable), line_color: null });
    const label = { y: 0.76, text_align: "right", text_font_size: "11px", text_color: themed("muted") };
    this.layers = {
      busy: learner.layer(Bokeh.Quad, ["left", "right"], { bottom: 0.28, top: 0.64, ...solid("learning") }),
      step: learner.layer(Bokeh.Segment, ["x0", "x1"], { y0: 0.22, y1: 0.72, line_color: themed("ink") }),
      label: learner.layer(Bokeh.Text, ["x", "text"], label),
      serving: learner.layer(Bokeh.Scatter, ["x"], { y: 0.08, marker: "inverted_triangle", size: 8, ...solid("muted") }),
      evaluation: learner.layer(Bokeh.Scatter, ["x"], { y: 0.46, size: 9, line_width: 2, line_color: themed("ink"), fill_color: themed("card") }),
      update: lanes.layer(Bokeh.Segment, ["x0", "x1", "y1"], { y0: 0, line_color: themed("muted"), line_alpha: 0.5, line_dash: "dashed" }),
    };
    for (const phase of PHASES) this.layers[phase] = lanes.layer(Bokeh.Quad, ["left", "right", "top", "bottom"], solid(phase));
    this.learnerArea.onpointermove = (event) => learner.view && this.hoverMark(event);
    this.lanesArea.onpointermove = (event) => lanes.view && this.hoverEpisode(event);
    this.lanesArea.onpointerdown = (event) => (this.pressedAt = event.clientX);
    this.lanesArea.onclick = (event) => {
      const episode = Math.abs(event.clientX - this.pressedAt) < 4 && this.episodeAt(event);
      if (episode) this.app.openEpisode(episode);
    };
  }

  setRange(start, end) {
    this.range = { start, end };
    for (const plot of [this.learner, this.lanes]) plot.figure.x_range.setv(this.range);
  }

  moved({ start, end }) {
    if (start === this.range.start && end === this.range.end) return;
    this.setRange(start, end);
    this.asked++; // An answer that is on its way would pull the view back.
    this.window = { start: start + this.extent[0], end: end + this.extent[0] };
    clearTimeout(this.timer);
    this.timer = setTimeout(() => (EXPORTED ? this.draw() : this.load()), 200);
  }

  draw() {
    const height = Math.max(packLanes(this.episodes), 16);
    this.lanes.figure.y_range.setv({ start: height, end: 0 });
    const seconds = PHASES.map((phase) => {
      const spans = this.episodes.flatMap(({ spans, lane }) => spans.filter(([of]) => of === phase).map((span) => [...span, lane]));
      const column = (place, offset = 0) => spans.map((span) => span[place] + offset);
      this.layers[phase].data = { left: column(1), right: column(2), top: column(3, 0.12), bottom: column(3, 0.88) };
      return sum(column(2)) - sum(column(1));
    });
    const [steps, updates, evaluations] = ["step", "serving", "evaluation"].map((kind) => this.marks.filter((mark) => mark.kind === kind));
    // Too many lines would hide what they mark.
    const times = (marks, most) => (marks.length > most ? [] : marks.map((mark) => mark.at));
    const busy = steps.flatMap((mark) => mark.busy);
    const room = ((this.range.end - this.range.start) * 64) / this.lanesArea.clientWidth;
    const labelled = [];
    for (const mark of steps) if (!labelled.length || mark.at - labelled.at(-1).at > room) labelled.push(mark);
    this.layers.busy.data = { left: busy.map(([start]) => start), right: busy.map(([, end]) => end) };
    this.layers.step.data = { x0: times(steps, 150), x1: times(steps, 150) };
    this.layers.label.data = { x: times(labelled, Infinity), text: labelled.map((mark) => `step ${Number(mark.number)}`) };
    this.layers.serving.data = { x: times(updates, 150) };
    this.layers.update.data = { x0: times(updates, 60), x1: times(updates, 60), y1: times(updates, 60).map(() => height) };
    this.layers.evaluation.data = { x: times(evaluations, 150) };
    const share = (place) => h("span.muted", ` ${Math.round((100 * seconds[place]) / (sum(seconds) || 1))}%`);
    fill(this.keys, PHASES.map((phase, place) => h("span.key", dot(phase), phase, share(place))), h("span.grow"),
      h("span.key", dot("learning"), "learner busy"), ["❘ step ends", "▾ weight update", "○ evaluation ends"].map((text) => h("span.key", text)));
  }

  episodeAt(event) {
    const { x, y } = this.lanes.at(event);
    const slack = this.lanes.at(event, 2).x - x;
    return this.episodes.find(({ lane, start, end }) => lane === Math.floor(y) && start - slack <= x && x <= end + slack);
  }

  hoverEpisode(event) {
    const episode = this.episodeAt(event);
    this.lanesArea.style.cursor = episode ? "pointer" : "grab";
    if (!episode) return hideTip();
    const spent = (phase) => sum(episode.spans.map(([of, start, end]) => (of === phase ? end - start : 0)));
    showTip(event, `${episode.id} · ${episode.task}`, [
      ["status", episode.status],
      ["score", number(episode.reward)],
      [episode.split === "eval" ? "evaluates step" : "trained in step", number(episode.step)],
      ...PHASES.map((phase) => [[dot(phase), phase], duration(spent(phase))]),
    ]);
  }

  hoverMark(event) {
    const { x } = this.learner.at(event);
    const slack = this.learner.at(event, 5).x - x;
    const names = { step: "step", serving: "samplers have version", evaluation: "evaluation of step" };
    const near = this.marks.filter(({ at, busy }) => Math.abs(at - x) < slack || busy.some(([start, end]) => start <= x && x <= end));
    const busy = (mark) => (mark.busy.length ? `busy ${duration(sum(mark.busy.map(([start, end]) => end - start)))}` : "");
    if (!near.length) return hideTip();
    showTip(event, `At ${duration(x)}`, near.slice(0, 6).map((mark) => [`${names[mark.kind]} ${mark.number}`, busy(mark)]));
  }

  retheme() {
    this.learner?.remove();
    this.lanes?.remove();
    this.learner = this.lanes = null;
  }
}
