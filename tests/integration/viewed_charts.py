"""Reads a chart as a person does: from where its labels and its lines are on the screen."""

import re
from itertools import pairwise

import numpy as np

_ON_SCREEN = """(chart) => {
  const place = (element, x, y) => {
    const point = new DOMPoint(x, y).matrixTransform(element.getScreenCTM());
    return [point.x, point.y];
  };
  const label = (text) => {
    const { x, y, width, height } = text.getBoundingClientRect();
    return { text: text.textContent, middle: [x + width / 2, y + height / 2], left: x, width,
             tick: place(text.previousSibling, 0, 0) };
  };
  const corners = (path) =>
    [...path.getAttribute("d").matchAll(/[ML]([^,]+),([^MLh]+)/g)].map(([, x, y]) => place(path, +x, +y));
  const all = (selector, read) => [...chart.querySelectorAll(selector)].map(read);
  return {
    left: chart.getBoundingClientRect().left,
    x: all(".tick.x text", label),
    y: all(".tick.y text", label),
    raw: all(".raw", corners),
    smooth: all(".smooth", corners),
    rings: all(".curve circle", (ring) => place(ring, ring.cx.baseVal.value, ring.cy.baseVal.value)),
    best: all("circle.best", (ring) => place(ring, ring.cx.baseVal.value, ring.cy.baseVal.value)),
    events: all(".chart-event", (event) => [event.textContent, place(event, 0, 0)[0]]),
  };
}"""
_INTO_SIGHT = """(area) => {
  const { top, bottom } = area.getBoundingClientRect();
  if (top < 200 || bottom > innerHeight) area.scrollIntoView({ block: "center" });
}"""


def _value_of(label):
    if clock := re.fullmatch(r"(\d+):(\d\d):([\d.]+)", label):
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3])
    return float(label.replace(",", "").removesuffix(" s"))


class Axis:
    """Fails unless the labels are distinct, stand at their ticks, and are in proportion to their places."""

    def __init__(self, labels, dimension):
        self.labels = [label["text"] for label in labels]
        self._values = np.array([_value_of(label) for label in self.labels])
        self._pixels = np.array([label["tick"][dimension] for label in labels])
        assert len(set(self._values)) == len(labels) >= 2, self.labels
        self.per_pixel = (self._values[-1] - self._values[0]) / (self._pixels[-1] - self._pixels[0])
        assert np.allclose([self.pixel(value) for value in self._values], self._pixels, atol=0.1), self.labels
        assert np.allclose([label["middle"][dimension] for label in labels], self._pixels, atol=1.5), self.labels
        if dimension == 0:
            assert all(a["left"] + a["width"] < b["left"] for a, b in pairwise(labels))

    def pixel(self, value):
        return self._pixels[0] + (value - self._values[0]) / self.per_pixel


def time_axis(page):
    return Axis(page.locator(".timeline-axis").evaluate(_ON_SCREEN)["x"], 0)


class Chart:
    def __init__(self, page, metric):
        self.area = page.locator(f'[data-metric="{metric}"] .chart')
        self.area.evaluate(_INTO_SIGHT)
        self.area.locator("> svg").wait_for()
        self.drawn = self.area.evaluate(_ON_SCREEN)
        self.x, self.y = Axis(self.drawn["x"], 0), Axis(self.drawn["y"], 1)
        assert all(label["left"] >= self.drawn["left"] for label in self.drawn["y"]), "A label is cut off."

    def has(self, places, points):
        """Whether, by the labels, these places on the screen are those steps and values."""
        expected = [[self.x.pixel(step), self.y.pixel(value)] for step, value in points]
        return len(places) == len(expected) and np.allclose(places, expected, atol=0.3, rtol=0)
