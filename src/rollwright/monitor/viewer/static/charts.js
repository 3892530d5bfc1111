"use strict";
// One metric of every run by step, drawn as SVG.

const CHART_MARGIN = { top: 10, right: 14, bottom: 22 };
const LABEL_LETTER_PIXELS = 6.6;
const DRAG_PIXELS = 5;

/** The steps and values of a metric. A step without it is left out, and one whose value was not finite is NaN. */
function seriesOf(rows, key) {
  // A step that played a task and has no reward for it is a gap, and no step to draw a line across.
  const played = key.startsWith("reward/") ? key.replace("reward", "episodes") : key;
  const having = rows.filter((row) => Object.hasOwn(row, key) || Object.hasOwn(row, played));
  return having.map((row) => ({ step: row.step, value: Number(row[key] ?? NaN), row }));
}

/** An exponential moving average over about `span` points. It is corrected for its start, and keeps the gaps. */
function smoothed(points, span) {
  let [average, mass] = [0, 0];
  return points.map(({ step, value }) => {
    if (Number.isNaN(value)) return { step, value };
    mass += 1 - mass / span;
    // In this form a constant stays exactly that.
    average = mass === 1 ? value : average + (value - average) / mass;
    return { step, value: average };
  });
}

/** The points between two steps, and one beyond each end, so that the line reaches the edges. */
function pointsWithin(points, [from, to]) {
  return points.filter((_, at) => (points[at + 1] ?? points[at]).step > from - 1 && (points[at - 1] ?? points[at]).step < to + 1);
}

/** Of the points in each column of pixels, the lowest and the highest: no spike is lost. */
function thinned(points, x) {
  if (points.length < 2 * (x.to - x.from)) return points;
  const columns = Map.groupBy(points, ({ step }) => Math.round(x.pixel(step)));
  return [...columns.values()].flatMap((column) => {
    const sorted = column.filter(({ value }) => !Number.isNaN(value)).sort((a, b) => a.value - b.value);
    return sorted.length ? [sorted[0], sorted.at(-1)].sort((a, b) => a.step - b.step) : column[0];
  });
}

function linePath(points, x, y) {
  const parts = thinned(points, x).map(({ step, value }, at, all) => {
    if (Number.isNaN(value)) return "";
    const begins = at === 0 || Number.isNaN(all[at - 1].value);
    // A line of no length is drawn as a dot, so a point between two gaps is seen.
    return `${begins ? "M" : "L"}${x.pixel(step).toFixed(1)},${y.pixel(value).toFixed(1)}${begins ? "h0" : ""}`;
  });
  return parts.join("");
}

class MetricChart {
  latest = h("div.chart-latest");
  area = h("div.chart");
  inSight = false;

  /** `task` is the one that the metric is of, if any. */
  constructor(key, title, task) {
    Object.assign(this, { key, task });
    this.card = h("div.card", h("div.bar", h("h3.grow", { title: key }, title), this.latest), this.area);
    this.card.dataset.metric = key;
    // A run has about a hundred metrics, of which a few are in sight.
    this.sight = new IntersectionObserver((entries) => {
      this.inSight = entries.at(-1).isIntersecting;
      this.draw();
    }, { rootMargin: "200px" });
    this.size = new ResizeObserver(() => this.draw());
    this.sight.observe(this.area);
    this.size.observe(this.area);
    Object.assign(this.area, {
      onpointerdown: (event) => this.press(event),
      onpointermove: (event) => this.move(event),
      onpointerup: (event) => this.release(event),
      onpointercancel: () => this.leave(),
      onpointerleave: () => this.leave(),
    });
  }

  /** `view` has the `runs` to draw, the `range` of steps and the `span` of the moving average. */
  show(view) {
    this.view = view;
    this.drawnWidth = null;
    refill(this.latest, view.runs.map((run) => this.latestOf(run)));
    this.draw();
  }

  latestOf(run) {
    const hasValue = (row) => row[this.key] != null;
    const row = run.steps.findLast(hasValue) ?? run.evaluations.findLast(hasValue);
    const several = this.view.runs.length > 1;
    return row && h("span", several && dot(run.colour), h("b", number(row[this.key])), h("span.muted", ` step ${number(row.step)}`));
  }

  draw() {
    const { clientWidth: width, clientHeight: height } = this.area;
    if (!this.inSight || !width || width === this.drawnWidth) return;
    this.drawnWidth = width;
    const { runs, range, span } = this.view;
    this.curves = runs.map((run) => {
      const train = seriesOf(run.steps, this.key);
      const all = { train, smooth: smoothed(train, span), held: seriesOf(run.evaluations, this.key) };
      return { run, ...Object.fromEntries(Object.entries(all).map(([name, points]) => [name, pointsWithin(points, range)])) };
    });
    const yTicks = this.valueTicks(Math.max(Math.round(height / 45), 3));
    if (yTicks.length < 2) {
      this.x = null;
      return fill(this.area, h("div.empty", "No values to draw"));
    }
    const left = 14 + LABEL_LETTER_PIXELS * Math.max(3, ...yTicks.map(({ label }) => label.length));
    const [right, bottom] = [width - CHART_MARGIN.right, height - CHART_MARGIN.bottom];
    const x = (this.x = new AxisScale(range, [left + 6, right - 6]));
    const y = new AxisScale([yTicks[0].value, yTicks.at(-1).value], [bottom, CHART_MARGIN.top]);
    const xTicks = ticks(...range, Math.max(((range[1] - range[0]) * 56) / (right - left), 1));
    this.cursor = svg("rect.chart-cursor", { y: y.to, height: y.from - y.to, width: 0 });
    // An inner drawing cuts off what lies outside it.
    const inner = { x: left, width: right - left, height, viewBox: `${left} 0 ${right - left} ${height}` };
    fill(this.area, svg("svg", { width, height, role: "img", "aria-label": `${this.key} by step` },
      yTicks.map(({ value, label }) => svg("g.tick.y", { transform: `translate(${left},${y.pixel(value)})` },
        svg("line", { x2: right - left }), svg("text", { x: -7 }, label))),
      xTicks.map(({ value, label }) => svg("g.tick.x", { transform: `translate(${x.pixel(value)},${bottom})` },
        svg("line", { y2: 4 }), svg("text", { y: 17 }, label))),
      svg("svg", inner, this.cursor, this.curves.map((curve) => this.drawRun(curve, x, y))),
    ));
    this.area.dataset.drawn = "yes";
  }

  valueTicks(count) {
    const [from, to] = this.view.range;
    let [low, high, whole] = [Infinity, -Infinity, true];
    for (const { train, smooth, held } of this.curves) {
      for (const point of [...train, ...smooth, ...held]) {
        if (Number.isNaN(point.value) || point.step < from || point.step > to) continue;
        low = Math.min(low, point.value - this.errorOf(point));
        high = Math.max(high, point.value + this.errorOf(point));
        if (point.row && !Number.isInteger(point.value)) whole = false;
      }
    }
    return low <= high ? valueTicks(low, high, count, whole && high - low >= 2) : [];
  }

  /** The standard error of a task's held-out reward. */
  errorOf({ row }) {
    return (this.key.startsWith("reward/") && row?.[this.key.replace("reward", "reward_stderr")]) || 0;
  }

  drawRun({ run, train, smooth, held }, x, y) {
    const event = (step, name) => svg("g.chart-event", { transform: `translate(${x.pixel(step)},${y.to})` },
      svg("line", { y2: y.from - y.to }), svg("text", { x: 4, y: 10 }, name));
    const forks = run.news.forks.map(({ step }) => step);
    const resumes = [...new Set(run.news.resumes)].filter((step) => !forks.includes(step));
    const radius = held.length * 20 > x.to - x.from ? 2 : 3.5;
    const ring = (point) => {
      const [cx, cy, error] = [x.pixel(point.step), y.pixel(point.value), this.errorOf(point)];
      const best = point.step === run.news.best?.step;
      return [
        error > 0 && svg("line.error", { x1: cx, x2: cx, y1: y.pixel(point.value - error), y2: y.pixel(point.value + error) }),
        svg(best ? "circle.best" : "circle", { cx, cy, r: best ? 5 : radius }),
      ];
    };
    return svg("g.curve", { style: `--colour: var(--${run.colour})` },
      forks.map((step) => event(step, "fork")),
      resumes.map((step) => event(step, resumes.length <= 3 && "resume")),
      svg("path.raw", { d: linePath(train, x, y) }),
      svg("path.smooth", { d: linePath(smooth, x, y) }),
      // With few steps, each is shown: a line may pass over steps that have no value.
      x.pixel(1) - x.pixel(0) >= 16 && svg(this.view.span > 1 ? "path.dots.faint" : "path.dots", { d: train.map((point) => linePath([point], x, y)).join("") }),
      svg("path.held", { d: linePath(held, x, y) }),
      held.filter(({ value }) => !Number.isNaN(value)).map(ring),
    );
  }

  pointer(event) {
    return Math.min(Math.max(event.clientX - this.area.getBoundingClientRect().left, this.x.from), this.x.to);
  }

  /** What each run has at the step nearest to a pixel. */
  pointsAt(pixel) {
    const points = this.curves.flatMap(({ run, train, held }) => [
      ...train.map((point) => ({ ...point, run, split: "train" })),
      ...held.map((point) => ({ ...point, run, split: "eval" })),
    ]);
    const distance = ({ step }) => Math.abs(this.x.pixel(step) - pixel);
    const nearest = points.reduce((best, point) => (distance(point) < distance(best) ? point : best), points[0]);
    return points.filter(({ step }) => step === nearest.step);
  }

  /** Where a click leads. Null if the episodes are not there to be read. */
  linkOf(points) {
    const fieldsOf = ({ step, split }) => ({ step, split, task: this.task });
    const point = points.find((each) => each.run.offersEpisodes(fieldsOf(each)));
    return point ? address.linkTo("episodes", { run: point.run.number ? point.run.name : null, ...fieldsOf(point) }) : null;
  }

  press(event) {
    if (!this.x || event.button !== 0) return;
    this.pressed = this.pointer(event);
    this.area.setPointerCapture(event.pointerId);
  }

  move(event) {
    if (!this.x) return;
    const pixel = this.pointer(event);
    if (this.pressed != null && Math.abs(pixel - this.pressed) >= DRAG_PIXELS) {
      this.mark(Math.min(pixel, this.pressed), Math.abs(pixel - this.pressed));
      return hideTip();
    }
    const points = this.pointsAt(pixel);
    this.mark(this.x.pixel(points[0].step) - 1, 2);
    this.area.style.cursor = this.linkOf(points) ? "pointer" : "";
    const line = (point) => [
      [dot(point.run.colour), point.run.name, point.split === "eval" && ", held out"],
      number(point.row[this.key], 6) + (this.errorOf(point) ? ` ± ${number(this.errorOf(point), 2)}` : ""),
    ];
    showTip(event, `Step ${number(points[0].step)}`, points.map(line));
  }

  release(event) {
    if (this.pressed == null || !this.x) return;
    const [pressed, pixel] = [this.pressed, this.pointer(event)];
    this.leave();
    if (Math.abs(pixel - pressed) >= DRAG_PIXELS) {
      const [from, to] = [this.x.value(Math.min(pressed, pixel)), this.x.value(Math.max(pressed, pixel))];
      return address.go({ from: Math.floor(from), to: Math.ceil(to) });
    }
    const link = this.linkOf(this.pointsAt(pixel));
    if (link) address.open(link);
  }

  leave() {
    this.pressed = null;
    this.mark(0, 0);
    hideTip();
  }

  mark(x, width) {
    this.cursor?.setAttribute("x", x);
    this.cursor?.setAttribute("width", width);
  }

  remove() {
    this.sight.disconnect();
    this.size.disconnect();
    this.card.remove();
  }
}
