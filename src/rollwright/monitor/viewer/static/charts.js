"use strict";
// Plots, drawn by Bokeh. It is given numbers only: it would read some names as TeX, so text stays in our own elements.

function themed(variable) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${variable}`).trim();
}

class Plot {
  constructor(element, options) {
    const tool = options.drag ?? new Bokeh.BoxZoomTool({ dimensions: "width" });
    this.element = element;
    this.figure = Bokeh.Plotting.figure({
      sizing_mode: "stretch_both",
      tools: [tool, ...(options.scroll ? [options.scroll] : [])],
      toolbar_location: null,
      background_fill_color: null,
      border_fill_color: null,
      outline_line_color: null,
      ...options.figure,
    });
    if (options.scroll) this.figure.toolbar.active_scroll = options.scroll;
    for (const axis of [...this.figure.xaxes, ...this.figure.yaxes]) {
      axis.setv({ axis_line_color: null, major_tick_line_color: null, minor_tick_line_color: null });
      axis.setv({ major_label_text_color: themed("muted"), major_label_text_font_size: "11px", major_tick_out: 0 });
    }
    this.figure.xgrid.grid_line_color = null;
    this.figure.ygrid.grid_line_color = themed("grid");
    element.onpointerleave = hideTip;
  }

  /** Adds a glyph whose `columns` come from data, and returns the source to put the data in. */
  layer(Glyph, columns, style) {
    const source = new Bokeh.ColumnDataSource({ data: Object.fromEntries(columns.map((name) => [name, []])) });
    const glyph = new Glyph({ ...Object.fromEntries(columns.map((field) => [field, { field }])), ...style });
    this.figure.add_glyph(glyph, source);
    return source;
  }

  async show() {
    this.view = await Bokeh.Plotting.show(this.figure, this.element);
    this.element.dataset.drawn = "yes";
  }

  /** The data coordinates under the pointer, `pixels` to its right. */
  at(event, pixels = 0) {
    const box = this.element.getBoundingClientRect();
    const { x_scale, y_scale } = this.view.frame;
    return { x: x_scale.invert(event.clientX + pixels - box.left), y: y_scale.invert(event.clientY - box.top) };
  }

  remove() {
    this.view?.remove();
    this.element.replaceChildren();
  }
}

/** An exponential moving average over about `span` points. It is corrected for its start, and steps over gaps. */
function smoothed({ x, y }, span) {
  let [total, mass] = [0, 0];
  const means = y.map((value) => {
    if (Number.isNaN(value)) return NaN;
    total += value - total / span;
    mass += 1 - mass / span;
    return total / mass;
  });
  // A thick line through thousands of points is slow to paint, and a smooth one does not need them all.
  const kept = (_, at) => at % Math.ceil(span / 4) === 0 || at === x.length - 1;
  return { x: x.filter(kept), y: means.filter(kept) };
}

function columnsOf(rows, source) {
  return Object.fromEntries(source.columns().map((name) => [name, rows.map((row) => row[name])]));
}

/** One metric of every run, by step. It is drawn when it first comes into sight. */
class MetricChart {
  constructor(key, title, runs) {
    Object.assign(this, { key, runs, latest: h("span.muted"), area: h("div.plot") });
    this.card = h("div.card", h("div.bar", h("h3.grow", title), this.latest), this.area);
    this.card.dataset.metric = key;
    this.watcher = new IntersectionObserver((entries) => entries.at(-1).isIntersecting && this.draw());
    this.watcher.observe(this.area);
  }

  draw() {
    this.watcher.disconnect();
    const plot = (this.plot = new Plot(this.area, { figure: { min_border_left: 44, min_border_right: 12 } }));
    plot.figure.x_range.range_padding = 0.03;
    plot.figure.xaxes[0].ticker.setv({ min_interval: 1, desired_num_ticks: 5 });
    plot.figure.xaxes[0].formatter.use_scientific = false;
    plot.figure.yaxes[0].ticker.desired_num_ticks = 4;
    plot.figure.yaxes[0].formatter.precision = 1;
    // Each glyph takes Bokeh long to set up, so all runs share two.
    this.lines = plot.layer(Bokeh.MultiLine, ["xs", "ys", "line_color", "line_alpha", "line_width", "line_dash"]);
    this.points = plot.layer(Bokeh.Scatter, ["x", "y", "size", "line_color", "fill_color"], { line_width: 2 });
    this.update(this.smoothing);
    this.area.ondblclick = () => plot.view.reset();
    plot.show().then(() => (this.area.onpointermove = (event) => this.hover(event)));
  }

  /** A step without the metric is left out. One whose value was not finite leaves a gap. */
  series(rows) {
    const having = rows.filter((row) => this.key in row);
    const y = having.map((row) => (typeof row[this.key] === "number" ? row[this.key] : NaN));
    return { x: having.map((row) => row.step), y };
  }

  update(smoothing) {
    this.smoothing = smoothing;
    const shown = this.runs.filter((run) => run.shown);
    fill(this.latest, shown.length === 1 && number(shown[0].steps.at(-1)?.[this.key]));
    if (!this.plot) return;
    const [lines, points] = [[], []];
    const longest = Math.max(...this.runs.map((run) => run.steps.length));
    for (const run of shown) {
      const [train, held, line_color] = [this.series(run.steps), this.series(run.evaluations), themed(run.colour)];
      const smooth = smoothed(train, 1 + smoothing * Math.max(longest / 20, 5));
      const line = ({ x, y }, line_width, line_alpha, line_dash = "solid") =>
        x.length && lines.push({ xs: x, ys: y, line_color, line_width, line_alpha, line_dash });
      line(train, 1, 0.22);
      line(smooth, 2, 1);
      line(held, 1, 0.8, "dashed");
      smooth.y.forEach((y, at) => {
        const alone = !Number.isFinite(smooth.y[at - 1]) && !Number.isFinite(smooth.y[at + 1]);
        if (alone) points.push({ x: smooth.x[at], y, size: 3, line_color, fill_color: line_color });
      });
      const fill_color = themed("card");
      held.y.forEach((y, at) => points.push({ x: held.x[at], y, size: 7, line_color, fill_color }));
    }
    this.lines.data = columnsOf(lines, this.lines);
    this.points.data = columnsOf(points, this.points);
  }

  hover(event) {
    const { x } = this.plot.at(event);
    const shown = this.runs.filter((run) => run.shown);
    const steps = shown.flatMap((run) => [...this.series(run.steps).x, ...this.series(run.evaluations).x]);
    const step = steps.reduce((best, each) => (Math.abs(each - x) < Math.abs(best - x) ? each : best), Infinity);
    const lines = shown.flatMap((run) =>
      [[run.steps, ""], [run.evaluations, ", evaluation"]].flatMap(([rows, suffix]) => {
        const row = rows.find((each) => each.step === step && this.key in each);
        return row ? [[[dot(run.colour), run.name + suffix], number(row[this.key])]] : [];
      }),
    );
    if (lines.length) showTip(event, `Step ${step}`, lines);
  }

  remove() {
    this.watcher.disconnect();
    this.plot?.remove();
    this.card.remove();
  }
}
